# Runs .ci/run, which needs no GPU. The image has the CUDA toolkit, so that the CUDA kernels are compiled too.
name: Linux
on: [push, pull_request, workflow_dispatch]
permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    container: nvidia/cuda:13.0.1-devel-ubuntu24.04
    timeout-minutes: 90
    env:
      CCACHE_DIR: /tmp/ccache
      PIP_NO_CACHE_DIR: "1"
    steps:
      - run: apt-get update -qq && apt-get install -qq --no-install-recommends git python3-dev python3-venv
        env:
          DEBIAN_FRONTEND: noninteractive
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/cache@v4
        with:
          path: /tmp/ccache
          key: ccache-${{ github.sha }}
          restore-keys: ccache-
      - run: .ci/run -DANYATTN_CUDA=ON
