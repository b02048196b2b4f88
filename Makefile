PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The torch that development uses. The package itself accepts 2.11 or later.
TORCH ?= torch==2.13.0
# The oldest NVRTC that the package accepts, which is the one that torch brings. Later ones accept more.
NVRTC ?= nvidia-cuda-nvrtc==13.0.88
# Where test-engines installs the engines: about 5 GB.
ENGINES ?= .venv-engines

.PHONY: demo test test-full test-engines lint bench sanitize

demo: $(VENV)/.ready
	$(BIN)/nvrtc-kernels demo

test: $(VENV)/.ready
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

# Builds every format for every architecture, where `test` covers them pairwise. It also runs many more candidates.
test-full:
	TEST_EVERY_PAIR=1 $(MAKE) test

test-engines: $(ENGINES)/.ready
	$(ENGINES)/bin/pytest -q tests/engines --ignore tests/engines/test_sglang_layers.py
	PYTHONPATH=$(ENGINES)/official-vllm $(ENGINES)/bin/pytest -q tests/engines/test_vllm_layers.py tests/engines/test_vllm_attention.py
	PYTHONPATH=$(ENGINES)/sglang $(ENGINES)/bin/pytest -q tests/engines/test_sglang_layers.py

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# Takes every figure, and writes them into the docs. It needs the peers: pip install humming-kernels fa3-fwd vllm
bench: $(VENV)/.ready
	$(BIN)/python benchmarks/measure.py
	$(BIN)/python benchmarks/tables.py

sanitize: $(VENV)/.ready
	$(BIN)/python -m tests.sanitize

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' '$(NVRTC)' --editable '.[dev]'
	touch $@

$(ENGINES)/.ready: pyproject.toml tests/engines/environment.sh
	PYTHON='$(PYTHON)' TORCH='$(TORCH)' tests/engines/environment.sh $(ENGINES)
	touch $@
