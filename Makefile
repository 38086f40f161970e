PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed$(EXTRA)
DEVELOPING := .venv/.developing$(EXTRA)

.PHONY: demo test lint

demo: $(INSTALLED)
	$(BIN)/gpucg run configs/diamonds.yaml

# Many tests start a process, which should find its bytecode. BLAS's idle threads would spin beside the other workers.
test: $(DEVELOPING)
	$(BIN)/python -m compileall -q gpucg kernels bench tests
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: $(DEVELOPING)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

# EXTRA=cuda13 or EXTRA=cuda12 brings in the GPU packages.
$(INSTALLED): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".$(if $(EXTRA),[$(EXTRA)])"
	touch $@

$(DEVELOPING): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[dev,$(or $(EXTRA),cuda-offline)]"
	touch $@ $(INSTALLED)
