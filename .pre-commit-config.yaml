# The same checks as CI, with the same versions: `.venv/bin/pre-commit install`.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, import-linter and mypy
        entry: scripts/lint
        language: system
        pass_filenames: false
        files: \.(py|ipynb|toml)$
