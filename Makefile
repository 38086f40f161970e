PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/.installed
	$(BIN)/gpucg run configs/diamonds.yaml

test: .venv/.installed-dev
	$(BIN)/python -m pytest -q

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

# EXTRA=cuda13 or EXTRA=cuda12 brings in the GPU packages.
.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".$(if $(EXTRA),[$(EXTRA)])"
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[dev,$(or $(EXTRA),cuda-offline)]"
	touch $@ .venv/.installed
