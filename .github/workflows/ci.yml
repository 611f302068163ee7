name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash

jobs:
  full:
    name: Lint and every test
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install the example's data
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq --no-install-recommends dataset-fashion-mnist
      - run: .ci/run

  test:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}, torch ${{ matrix.torch }}
    runs-on: ${{ matrix.os }}
    # Where workers are spawned, each takes seconds to import torch.
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.10", torch: "2.4" }
          - { os: ubuntu-latest, python: "3.14", torch: "2.14" }
          - { os: windows-latest, python: "3.11", torch: "2.14" }
          - { os: macos-latest, python: "3.13", torch: "2.14" }
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      # run.py keeps a torch that is in .venv already, and installs its dependencies with the project's.
      - name: Install a CPU build of torch
        env:
          PYTHON: ${{ runner.os == 'Windows' && '.venv/Scripts/python' || '.venv/bin/python' }}
          TORCH: torch==${{ matrix.torch }}.*
          # PyPI's builds for Windows and macOS have no CUDA.
          INDEX: ${{ runner.os == 'Linux' && 'https://download.pytorch.org/whl/cpu' || '' }}
        run: |
          python -m venv .venv
          "$PYTHON" -m pip install --quiet --no-deps ${INDEX:+--index-url "$INDEX"} "$TORCH"
      - run: python run.py test -ra --durations=20
