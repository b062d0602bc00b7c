# Needs a self-hosted runner with the label `gpu`, a Hopper card and a driver for CUDA 13.
# Pull requests do not start it, since they would run a stranger's code on that machine.
name: GPU tests

on:
  workflow_dispatch:
  workflow_call:

permissions:
  contents: read

jobs:
  wheels:
    uses: ./.github/workflows/wheels.yml

  test:
    needs: wheels
    runs-on: [self-hosted, linux, gpu]
    strategy:
      matrix:
        torch: ["2.10", "2.14", "2.16"] # PyPI builds 2.10 for CUDA 12 and 2.14 for CUDA 13
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v8
        with:
          pattern: variant-*
          merge-multiple: true
          path: build/
      - run: make environment TORCH='torch==${{ matrix.torch }}.*'
      - name: Fail if there is no card, since the tests would only be skipped
        run: .venv/bin/python -c 'import torch; print(torch.cuda.get_device_name())'
      - run: make test-built TEST_FLAGS="-m gpu"
