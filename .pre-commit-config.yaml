# The hooks use the pinned tools that `make install` puts in .venv.
exclude: ^(reports|tests/fixtures)/
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --force-exclude
        language: system
        types_or: [python, pyi, jupyter]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, pyi, jupyter]
      - id: jupytext
        name: jupytext --sync
        entry: .venv/bin/jupytext --sync --pre-commit-mode
        language: system
        files: ^notebooks/\d\d_\w+\.(py|ipynb)$
