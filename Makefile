PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The torch that development uses. The package itself accepts 2.11 or later.
TORCH ?= torch==2.13.0

.PHONY: demo test lint bench sanitize

demo: $(VENV)/.ready
	$(BIN)/nvrtc-kernels demo

test: $(VENV)/.ready
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.ready
	$(BIN)/nvrtc-kernels bench

sanitize: $(VENV)/.ready
	$(BIN)/python tests/sanitize.py
	$(BIN)/python tests/sanitize_moe.py
	$(BIN)/python tests/sanitize_attention.py

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[dev]'
	touch $@
