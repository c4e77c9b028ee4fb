name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # Intel Macs are absent because llvmlite has no wheel for them.
  suite:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { system: ubuntu-24.04, python: "3.11" }
          - { system: ubuntu-24.04, python: "3.13" }
          - { system: ubuntu-24.04-arm, python: "3.13" }
          - { system: macos-15, python: "3.13" }
          - { system: windows-2025, python: "3.13" }
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python run.py demo
      - run: python run.py test

  # JAX, with which the suite compares, has no wheel for Windows on ARM.
  windows-on-arm:
    runs-on: windows-11-arm
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install -c constraints.txt -e . pytest
      - run: python -m tests.digests
      - run: python -m pytest -q tests/system tests/backends/native/runtime/test_pool.py tests/train/checkpoints/test_kill.py
