# One hook, so that a commit meets the same tools and versions as CI.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import-linter
        entry: make lint
        language: system
        types_or: [python, toml]
        pass_filenames: false
