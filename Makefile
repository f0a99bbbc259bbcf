PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
DEMO_VENV := .venv-demo
DEMO := data/demo

.PHONY: demo test lint bench installed

demo: $(DEMO_VENV)/ready
	$(DEMO_VENV)/bin/python examples/standard_library.py $(DEMO)/stdlib.jsonl
	$(DEMO_VENV)/bin/tokenmill build $(DEMO)/stdlib.jsonl -o $(DEMO)/stdlib --tokenizer gpt2 --overwrite
	$(DEMO_VENV)/bin/tokenmill inspect $(DEMO)/stdlib
	$(DEMO_VENV)/bin/tokenmill verify $(DEMO)/stdlib
	$(DEMO_VENV)/bin/python examples/first_batch.py $(DEMO)/stdlib

test: lint
	$(BIN)/pytest -n auto --maxprocesses 4 --ignore tests/services
	@# The services run with no network, so the tokenizer that their tests use must be in the cache.
	$(BIN)/python -c "from tokenmill.tokenizer import resolve; resolve('gpt2')"
	tests/services/isolated $(BIN)/pytest tests/services

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# As a user gets it: outside the checkout, with no extras, from a wheel and from a git URL.
installed:
	PYTHON=$(PYTHON) tests/installed.sh

bench: $(VENV)/ready
	$(BIN)/python -m benchmarks $(ARGS)

$(DEMO_VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(DEMO_VENV)
	$(DEMO_VENV)/bin/pip install --quiet --editable .
	touch $@

$(VENV)/ready: pyproject.toml Makefile
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[gigatoken,megatron,ray,s3]" --group test
	@# Its dataset code needs none of its GPU dependencies, and runs on 3.11 though it asks for 3.12.
	$(BIN)/pip install --quiet --no-deps --ignore-requires-python megatron-core==0.19.2
	touch $@
