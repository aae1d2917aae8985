# Each target sets up what it needs in .venv or build/. Only Python 3.11 or later and make are required.

PYTHON ?= $(shell for p in python3 python3.14 python3.13 python3.12 python3.11 python; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
VENV ?= .venv
MODELS ?= models
BIN := $(VENV)/bin
PIP := -m pip install --quiet --disable-pip-version-check
INSTALL := $(BIN)/python $(PIP)
EXPORT := build/export/bin/python benchmarks/export_models.py --models $(MODELS)
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile $(ARGS)
# Tests start many processes, which is slow where Python is told not to cache bytecode.
BYTECODE := $(BIN)/python -m compileall -q loopwright

.PHONY: help demo test test-slow test-gpu test-wheel lint models peers language-peers peers-gpu

help:
	@echo "make demo        tune MiniLM for a minute, and compare it with onnxruntime"
	@echo "make test        the test suite"
	@echo "make test-slow   the long tests, which CI also runs"
	@echo "make test-gpu    the CUDA tests on a real GPU, in place of the mock driver"
	@echo "make test-wheel  run the main job outside the checkout, from a wheel and from a git URL"
	@echo "make lint        ruff, mypy and import-linter"
	@echo "make models      export and quantise the real models of test-slow and benchmarks/ (2 GB)"
	@echo "make peers       those, ViT, Whisper, SmolLM2, OpenVINO and TVM, for the scripts in benchmarks/"
	@echo "make language-peers  SmolLM2, onnxruntime-genai and llama.cpp, for benchmarks/language_model.py"
	@echo "make peers-gpu   add PyTorch for CUDA, for benchmarks/cuda.py and test-gpu"

demo: $(VENV)/.demo
	@$(BIN)/python examples/demo.py $(ARGS)

test: $(VENV)/.dev
	@$(BYTECODE)
	$(PYTEST)

test-slow: $(VENV)/.dev
	@$(BYTECODE)
	LOOPWRIGHT_MODELS=$(MODELS) $(PYTEST) -m slow

test-gpu: $(VENV)/.dev
	@$(BYTECODE)
	LOOPWRIGHT_TEST_GPU=1 $(BIN)/python -m pytest -q -m "" tests/cuda/runtime $(ARGS)

test-wheel: $(BIN)/pip
	$(BIN)/python .ci/check_wheel.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

models: $(MODELS)/.quantized

# OpenVINO comes without its dependencies, which leaves out its telemetry.
peers: $(VENV)/.dev models $(MODELS)/vit.onnx $(MODELS)/smollm2_int4.gguf build/tvm/.installed
	$(INSTALL) --no-deps "openvino>=2026.5"

language-peers: $(VENV)/.dev $(MODELS)/smollm2_int4.gguf build/language/.installed

peers-gpu: $(VENV)/.dev
	$(INSTALL) torch transformers

$(MODELS)/.exported: benchmarks/export_models.py benchmarks/export-requirements.txt | build/export/.installed
	$(EXPORT) resnet18 resnet50 mobilenetv2 distilbert distilgpt2_kv
	$(EXPORT) --dynamo resnet18 resnet50 distilbert distilgpt2_kv
	@touch $@

$(MODELS)/.quantized: benchmarks/quantize_models.py $(MODELS)/.exported | $(VENV)/.dev
	$(BIN)/python benchmarks/quantize_models.py --models $(MODELS)
	@touch $@

$(MODELS)/vit.onnx: | build/export/.installed
	$(EXPORT) whisper_encoder vit

$(MODELS)/smollm2_int4.gguf: | build/export/.installed
	build/export/bin/python $(PIP) onnxruntime-genai==0.18.0 gguf==0.19.0
	$(EXPORT) smollm2 smollm2_int4

# The exporter and some peers have environments of their own, so that their pins bind nothing else.
build/export/.installed build/tvm/.installed build/language/.installed: build/%/.installed: benchmarks/%-requirements.txt
	$(PYTHON) -m venv build/$*
	build/$*/bin/python $(PIP) --requirement $<
	@touch $@

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "Python 3.11 or later is needed: make PYTHON=/path/to/it"; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	@echo "Installing Loopwright and its dependencies into $(VENV), the first time only..."
	@$(INSTALL) --editable ".[$*]"
	@touch $@
