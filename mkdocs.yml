site_name: gompute-py
site_description: Write a scalar Python function once, and run it on the CPU, CUDA and HIP with the same bits on each.

# The site loads nothing from another host. Web fonts, `repo_url` and Mermaid diagrams would each do so.
theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

plugins:
  - search:
      # Split at punctuation too, so that `to_host` finds `array.to_host(out)`. Drop `g.`, which every page has.
      separator: '\bg\.|[\s\-.,:;=()\[\]"`/]+'
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions:
              - scripts/api_reference.py
            docstring_options:
              warn_missing_types: false
            docstring_section_style: list
            heading_level: 3
            show_root_heading: true
            show_signature: false  # The extension writes each signature.
            show_source: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

nav:
  - Home: index.md
  - Getting started:
      - tutorial.md
      - install.md
      - platforms.md
  - Using it:
      - guide.md
      - ufuncs.md
      - operations.md
      - rows.md
      - language.md
      - existing.md
      - math.md
      - random.md
      - gradients.md
      - backends.md
      - gpus.md
      - raw.md
      - frameworks.md
      - stacks.md
      - polars.md
  - Shipping:
      - shipping.md
      - deployment.md
      - command.md
  - Looking things up:
      - reference.md
      - troubleshooting.md
      - migrating.md
      - upgrading.md
      - performance.md
  - Inside:
      - architecture.md
      - bundle-format.md
      - testing.md
