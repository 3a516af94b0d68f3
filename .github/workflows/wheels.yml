name: Wheels

on:
  workflow_dispatch:
  push:
    tags: ["v*"]
  pull_request:
    paths:
      - .github/workflows/wheels.yml
      - CMakeLists.txt
      - cibuildwheel.toml
      - csrc/**
      - pyproject.toml
      - tests/wheel_smoke.py

permissions:
  contents: read

jobs:
  wheel:
    name: ${{ matrix.platform }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { platform: linux-x86_64, runner: ubuntu-24.04 }
          - { platform: linux-aarch64, runner: ubuntu-24.04-arm }
          - { platform: macos-arm64, runner: macos-15 }
          - { platform: windows-x86_64, runner: windows-2025 } # with the image's MinGW-w64
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install cibuildwheel==4.4.0
      - run: python -m cibuildwheel --config-file cibuildwheel.toml --output-dir wheelhouse
      - uses: actions/upload-artifact@v5
        with:
          name: wheel-${{ matrix.platform }}
          path: wheelhouse/*-py3-none-*.whl
          if-no-files-found: error
