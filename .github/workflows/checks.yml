name: Checks

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  lint:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: make lint
      - uses: mamba-org/setup-micromamba@v2
      - name: Check the workflows
        run: |
          micromamba create --yes --quiet --prefix "$RUNNER_TEMP/lint" --channel conda-forge actionlint shellcheck
          PATH="$RUNNER_TEMP/lint/bin:$PATH" actionlint

  vllm:
    name: The plugin in vLLM, on the CPU
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: make test-vllm

  cuda:
    name: Compile for every card
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: make release RELEASE_FLAGS="--only 13.0 --spill-free tools/spill_free.txt"

  cpu-variant:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: make release RELEASE_FLAGS="--only cpu"
      - uses: actions/upload-artifact@v7
        with:
          name: checked-cpu-variant
          path: build/

  test:
    name: One binary under torch ${{ matrix.torch }}
    needs: cpu-variant
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        include:
          - { torch: "2.10", python: "3.12", newer: false }
          - { torch: "2.13", python: "3.11", newer: false }
          - { torch: "2.14", python: "3.11", newer: true }
          - { torch: "2.16", python: "3.12", newer: true }
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v8
        with:
          name: checked-cpu-variant
          path: build/
      - run: make environment TORCH='torch==${{ matrix.torch }}.*'
      - if: matrix.newer
        run: .venv/bin/python -m pip install -r tools/requirements-newer.txt
      - run: make test-built
      - run: make test-hub
