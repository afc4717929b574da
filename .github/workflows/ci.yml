# This workflow has been checked with actionlint, and has not yet run.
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
  cancel-in-progress: true

jobs:
  everything:
    name: Every check, with software GPUs
    runs-on: ubuntu-24.04
    container:
      image: python:3.11-bookworm
      options: --privileged # Wine gets a mount namespace of its own
    timeout-minutes: 60
    env:
      ACCELC_TORCH_INDEX: https://download.pytorch.org/whl/cpu # the runner's disk is small
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - name: Install micromamba
        run: |
          curl -fsSL https://conda.anaconda.org/conda-forge/linux-64/micromamba-2.9.0-0.tar.bz2 |
            tar -xj -C /usr/local bin/micromamba
      - run: .ci/run

  first-day:
    name: A user's first day, on ${{ matrix.os }} with Python ${{ matrix.python }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, windows-11-arm, macos-15]
        python: ["3.11", "3.14"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python bootstrap.py accelc doctor
      - run: python bootstrap.py accelc doctor --full -o report.md
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report-${{ matrix.os }}-${{ matrix.python }}
          path: report.md
      - name: Compile, verify and pack a PyTorch model
        if: matrix.os != 'windows-11-arm' # PyPI has no PyTorch for it
        shell: bash
        run: |
          python bootstrap.py accelc compile resnet18 --target cpu
          python bootstrap.py accelc verify artifacts/resnet18
          python bootstrap.py accelc pack artifacts/resnet18 -o dist

  tests:
    name: The tests that need no software GPU, on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        os: [windows-2025, macos-15]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python bootstrap.py pytest
