# Runs the tests on real Linux, Windows and macOS machines, and compares their bits with Linux x86-64's.
name: platforms

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  baseline:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make lint test
      - run: .venv/bin/python -m tests.platforms.baseline baseline
      - uses: actions/upload-artifact@v4
        with:
          name: baseline
          path: baseline

  platform:
    needs: baseline
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15]
        python: ["3.11", "3.14", "3.14t"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v5
        with:
          name: baseline
          path: baseline
      - run: python -m pip install --editable . pytest pytest-timeout
      - run: >-
          python -m pytest --cpu-only --baseline=baseline -m "not slow and not frameworks"
          tests/platforms tests/frontend tests/conformance/test_language.py
          tests/conformance/test_random_kernels.py tests/conformance/repeats/test_fast_path.py
