PYTHON ?= python3
CONDA ?= $(firstword $(shell command -v micromamba; command -v mamba; command -v conda) micromamba)
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

# A CPU build of torch brings no Triton. Other builds bring their own, which must stay.
ENSURE_TRITON := $(BIN)/python -c 'import triton' 2>/dev/null || $(INSTALL) '.[triton]'

.PHONY: run test lint wheel-check ttnn llama-cpp lm-eval vllm oldest newest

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

# llama.cpp's own programs run our GGUF files. The tests look for them here, and then on PATH.
llama-cpp: .venv-llama-cpp/bin/llama-perplexity

.venv-llama-cpp/bin/llama-perplexity:
	$(CONDA) create --yes --quiet --prefix $(CURDIR)/.venv-llama-cpp --override-channels \
		--channel conda-forge 'llama.cpp=9222=cpu*'

# lm-eval stands for the user's own, so its packages stay out of our environment. It borrows ours
# through a .pth file, which spares it a second torch.
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

lm-eval: .venv-lm-eval/.installed

.venv-lm-eval/.installed: .venv/.development
	$(BIN)/python -m venv --clear .venv-lm-eval
	$(BIN)/python $(SITE_PACKAGES) >"$$(.venv-lm-eval/bin/python $(SITE_PACKAGES))/borrowed.pth"
	.venv-lm-eval/bin/pip install --quiet --constraint constraints.txt 'lm-eval[hf]'
	touch $@

# vLLM's own loader reads our packed checkpoints. CASES takes globs, as in CASES='qwen3* llama'.
VLLM_CASES := .venv-vllm/cases $(foreach glob,$(CASES),'$(glob)')

vllm: export OMP_NUM_THREADS := 1
vllm: export PYTHONPATH := tests:.dev
vllm: export MPCONSOLE_HOME := $(CURDIR)/.venv-vllm/cases/.home
vllm: export VLLM_CACHE_ROOT := $(CURDIR)/.venv-vllm/cache
vllm: .venv/.development .venv-vllm/.installed
	rm -rf .venv-vllm/cases
	.venv-vllm/bin/python tests/vllm_loader/known.py .venv-vllm/cases
	$(BIN)/python tests/vllm_loader/export.py $(VLLM_CASES)
	.venv-vllm/bin/python tests/vllm_loader/check.py $(VLLM_CASES)

# The last three would otherwise bring CUDA's libraries, and another torch.
.venv-vllm/.installed: tests/vllm_loader/requirements.txt
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/pip install --quiet --requirement $<
	.venv-vllm/bin/pip install --quiet --no-deps vllm==0.36.0 torchvision==0.28.0 xgrammar==0.2.9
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
