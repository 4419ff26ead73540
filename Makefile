# Each target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
# For development only: the package itself takes any torch from 2.5 on.
TORCH ?= 2.13.0
# Default: the newest.
LIGHTNING ?=
BIN = $(VENV)/bin

.PHONY: demo test lint test-gpu test-torch bench

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Installs nothing, so that it runs with no network: in $(VENV) if there is one, else with $(PYTHON) as it is.
test-gpu:
	PYTHONPATH=$(CURDIR) $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m pytest tests/test_gpu.py $(ARGS)

# The suite on another torch, in an environment of its own: make test-torch TORCH=2.5.1 [LIGHTNING=2.4.0]
test-torch:
	$(MAKE) test VENV=.venv-torch-$(TORCH)$(LIGHTNING:%=-lightning-%)

bench: $(VENV)/.dev
	$(BIN)/python benchmarks/run.py $(ARGS)

$(VENV)/.base: pyproject.toml hatch_build.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==$(TORCH) $(if $(LIGHTNING),lightning==$(LIGHTNING) pytorch-lightning==$(LIGHTNING))
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
