# Builds on macOS for arm64, and checks every device that the runner has. Hosted runners' virtual GPU lacks Apple
# silicon's matrix units, so only a real Mac covers every kernel.
name: macOS
on: [push, pull_request, workflow_dispatch]
permissions:
  contents: read

jobs:
  # This job builds the checkout with Slang's compiler library from slangpy, whose wheel needs macOS 26.
  checkout:
    runs-on: macos-26
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python scripts/demo.py -DANYATTN_SHADERS=ON
      - run: build/release/bin/anyattn check --device cpu
      - run: build/release/bin/anyattn check --device metal --report report.txt || true; cat report.txt
      - run: build/release/bin/anyattn check --device metal
      - run: cmake --build build/release --target metal_engine && build/release/bin/metal_engine
      - run: build/release/bin/anyattn check --device webgpu --filter founding/,option/
        if: ${{ !cancelled() }}

  sdist:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz

  # This job installs the source distribution, which carries its compiled shaders and so needs no Slang.
  from-sdist:
    needs: sdist
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: sdist
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install anyattn-*.tar.gz
      - run: anyattn devices
      - run: anyattn check --device metal --filter founding/,option/,decode/

  # This job runs PyTorch's tensors on `mps`, with the oldest and the newest release that the tests use.
  pytorch:
    needs: sdist
    runs-on: macos-15
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        requirements: [oldest, test]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: sdist
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install anyattn-*.tar.gz pytest "$(grep '^torch==' scripts/requirements-${{ matrix.requirements }}.txt)"
      # Without the device the tests would be skipped.
      - run: python -c 'import sys, torch; sys.exit(0 if torch.backends.mps.is_available() else "PyTorch finds no GPU")'
      - run: python -m pytest tests/python/test_mps.py
