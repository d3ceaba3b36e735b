PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

# A CPU build of torch brings no Triton. Other builds bring their own, which must stay.
ENSURE_TRITON := $(BIN)/python -c 'import triton' 2>/dev/null || $(INSTALL) '.[triton]'

.PHONY: run test lint wheel-check ttnn oldest newest

run: .venv/.runtime
	$(BIN)/mpconsole

# One thread a process: the tests run side by side, and start subprocesses of their own.
test: .venv/.development
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-check: .venv/.development
	.ci/check-wheel

oldest newest:
	PYTHON=$(PYTHON) .ci/check-range $@ $(ARGS)

# ttnn needs Python 3.12 and NumPy 1, so the test of our ttnn export has its own environment.
ttnn: .venv-ttnn/.installed

.venv-ttnn/.installed:
	$(or $(PYTHON312),python3.12) -m venv .venv-ttnn
	.venv-ttnn/bin/pip install --quiet ttnn msgspec pyyaml platformdirs
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing mpconsole into .venv. The first time, this takes a few minutes."
	$(INSTALL) .
	$(ENSURE_TRITON)
	touch $@

.venv/.development: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev,ray]'
	$(ENSURE_TRITON)
	touch $@ .venv/.runtime
