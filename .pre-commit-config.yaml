# `pre-commit install` turns this on. The hook uses the versions of the linters that .ci/run does.
repos:
  - repo: local
    hooks:
      - id: lint
        name: format and lint
        entry: python3 scripts/lint.py --fix --quick
        language: system
        pass_filenames: false
