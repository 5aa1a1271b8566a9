name: test
on: [push, pull_request]
permissions:
  contents: read
defaults:
  run:
    shell: bash

jobs:
  linux:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo apt-get update && sudo apt-get install --yes --no-install-recommends wine wine64
      - run: .ci/run

  wheels:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: make wheels
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/

  # Each wheel on its real system, and then the install from source there.
  systems:
    needs: wheels
    strategy:
      fail-fast: false
      matrix:
        os: [windows-2025, macos-15, macos-15-intel, ubuntu-24.04, ubuntu-24.04-arm]
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.os }}
    steps:
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - run: pip install pytest hypothesis psutil matplotlib ml_dtypes
      - run: pip install --no-index --only-binary alignloss --find-links dist alignloss
      - run: pytest tests/python/numpy
      - name: PyTorch and the aligner
        if: matrix.os != 'macos-15-intel'  # PyTorch 2.4 has no build for it.
        run: |
          pip install --find-links dist "alignloss[speech]" accelerate soundfile pysubs2 monotonic-alignment-search
          pytest tests/python/torch --ignore tests/python/torch/test_keras.py
      - run: alignloss check
      - run: pip install --force-reinstall --no-deps . && alignloss check

  publish:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: [linux, systems]
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write  # PyPI trusts this workflow, so no token is stored.
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - name: The tag is the version
        run: test -f "dist/alignloss-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: pypa/gh-action-pypi-publish@release/v1
