site_name: gompute-py
site_description: Write a scalar Python function once, and run it on the CPU, CUDA and HIP with the same bits on each.

theme:
  name: readthedocs
  highlightjs: false  # it would load a script from another site

markdown_extensions:
  - toc:
      permalink: true

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

nav:
  - index.md
  - Using it:
      - guide.md
      - operations.md
      - rows.md
      - language.md
      - existing.md
      - math.md
      - random.md
      - backends.md
      - gpus.md
      - raw.md
      - stacks.md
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
