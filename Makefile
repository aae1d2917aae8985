# Each target sets up what it needs in .venv. Only Python 3.11 or later and make are required.

PYTHON ?= $(shell for p in python3 python3.14 python3.13 python3.12 python3.11 python; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile $(ARGS)
# Tests start many processes, which is slow where Python is told not to cache bytecode.
BYTECODE := $(BIN)/python -m compileall -q loopwright

.PHONY: help demo test test-slow test-gpu test-wheel lint peers

help:
	@echo "make demo        tune MiniLM for a minute, and compare it with onnxruntime"
	@echo "make test        the test suite"
	@echo "make test-slow   the long tests, which CI also runs"
	@echo "make test-gpu    the CUDA tests on a real GPU, in place of the mock driver"
	@echo "make test-wheel  run the main job outside the checkout, from a wheel and from a git URL"
	@echo "make lint        ruff, mypy and import-linter"
	@echo "make peers       add OpenVINO, for the scripts in benchmarks/"

demo: $(VENV)/.demo
	@$(BIN)/python examples/demo.py $(ARGS)

test: $(VENV)/.dev
	@$(BYTECODE)
	$(PYTEST)

test-slow: $(VENV)/.dev
	@$(BYTECODE)
	$(PYTEST) -m slow

test-gpu: $(VENV)/.dev
	@$(BYTECODE)
	LOOPWRIGHT_TEST_GPU=1 $(BIN)/python -m pytest -q -m "" tests/gpu_runtime $(ARGS)

test-wheel: $(BIN)/pip
	$(BIN)/python .ci/check_wheel.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Without its dependencies, which leaves out its telemetry.
peers: $(VENV)/.dev
	$(INSTALL) --no-deps "openvino>=2026.5"

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "Python 3.11 or later is needed: make PYTHON=/path/to/it"; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	@echo "Installing Loopwright and its dependencies into $(VENV), the first time only..."
	@$(INSTALL) --editable ".[$*]"
	@touch $@
