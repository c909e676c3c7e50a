PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CLOCKS := $(shell find runtime -name clock.c)
PIP_FLAGS ?=
INSTALL := -m pip install --quiet $(PIP_FLAGS)

# Hundreds of tests start a new Python. Without cached bytecode, each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo wheel torch test test-torch test-newest test-floors test-installs lint docs benchmarks

demo: $(VENV)/.for-use
	$(BIN)/optap demo

# Builds one wheel for every Python, with the clocks in it. auditwheel gives it its tag, and refuses it if it
# has no clock, or needs a newer glibc than LiteRT's own wheels do.
wheel: | $(BIN)/python
	$(BIN)/python $(INSTALL) auditwheel hatchling patchelf
	rm -rf build/wheel dist/optap-*manylinux*.whl
	$(BIN)/python -m hatchling build --target wheel --directory build/wheel
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m auditwheel repair \
		--plat manylinux_2_27_$$(uname -m) --wheel-dir dist build/wheel/*.whl

test: $(VENV)/.for-development
	$(BIN)/pytest --numprocesses auto

# Tests and benchmarks of PyTorch need this. No extra asks for it, since the download can be gigabytes.
torch: $(VENV)/.for-development
	$(BIN)/python $(INSTALL) torch==2.13.0 accelerate sentence-transformers

# `make test` skips these where PyTorch is missing. Each has "torch" in its name, which tests/conftest.py checks.
test-torch: torch
	$(BIN)/pytest --numprocesses auto -k torch

# The dev extra holds LiteRT back, through litert-quantizer. Users get the newest, so this tests it, with no extras.
test-newest:
	$(PYTHON) -m venv --clear $(VENV)-newest
	$(VENV)-newest/bin/python $(INSTALL) --editable . pytest pytest-xdist hypothesis
	$(VENV)-newest/bin/optap demo
	$(VENV)-newest/bin/pytest --numprocesses auto tests/instrument/observers \
		$(addprefix tests/runtime/,test_session.py serving/test_plans.py engines/litert quantization/test_litert_rewriting.py)

# Installs the oldest version that pyproject.toml allows of every dependency, and uses each main feature once.
test-floors:
	$(PYTHON) -m venv --clear $(VENV)-floors
	$(PYTHON) .ci/floors.py > $(VENV)-floors/floors.txt
	$(VENV)-floors/bin/python $(INSTALL) --requirement $(VENV)-floors/floors.txt ".[all,onnx]"
	$(VENV)-floors/bin/python .ci/main_job.py

# Installs the wheel and the sdist where there is no compiler, and profiles a model with each.
test-installs: $(VENV)/.for-development wheel
	$(BIN)/python .ci/check_installs.py dist/optap-*manylinux*.whl

lint: $(VENV)/.for-development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.for-development
	$(BIN)/mkdocs build --strict

# PyTorch needs onnxscript for the exports that one group checks.
benchmarks: torch
	$(BIN)/python $(INSTALL) onnxscript
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.for-use: pyproject.toml $(CLOCKS) | $(BIN)/python
	$(BIN)/python $(INSTALL) --editable .
	touch $@

$(VENV)/.for-development: pyproject.toml $(CLOCKS) | $(BIN)/python
	$(BIN)/python $(INSTALL) --editable ".[dev]"
	touch $@
