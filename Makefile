PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CLOCK := runtime/backends/litert/clock.c

.PHONY: demo torch test test-newest test-installs lint docs benchmarks

demo: $(VENV)/.for-use
	$(BIN)/optap demo

test: $(VENV)/.for-development
	$(BIN)/pytest --numprocesses auto

# Tests and benchmarks of PyTorch need this. No extra asks for it, since the download can be gigabytes.
torch: $(VENV)/.for-development
	$(BIN)/python -m pip install --quiet torch==2.13.0

# The quantizer pins an older LiteRT, so the core is also tested on the newest, with no extras.
test-newest:
	$(PYTHON) -m venv $(VENV)-newest
	$(VENV)-newest/bin/python -m pip install --quiet --editable . pytest pytest-xdist hypothesis
	$(VENV)-newest/bin/pytest --numprocesses auto tests/instrument $(addprefix tests/runtime/,test_session.py serving/test_plans.py engines/litert)

# Installs a wheel built with a compiler and one built without, and profiles a model with each.
test-installs: $(VENV)/.for-development
	$(BIN)/python .ci/check_installs.py

lint: $(VENV)/.for-development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.for-development
	$(BIN)/mkdocs build --strict

benchmarks: $(VENV)/.for-development
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.for-use: pyproject.toml $(CLOCK) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.for-development: pyproject.toml $(CLOCK) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
