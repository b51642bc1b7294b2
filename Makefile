# Each target sets up what it needs in a virtual environment. Only `gpu` uses the Python that is already there.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
SOURCES := pyproject.toml constraints.txt CMakeLists.txt $(wildcard csrc/*) fe_fast/export/c/posterior.c
PYTEST := $(BIN)/pytest --numprocesses auto --dist worksteal
OLDEST_TRITON := 3.6.0

.PHONY: demo test test-all lint bench accuracy sanitize clang triton-compile install-check gpu

demo: $(VENV)/.built
	$(BIN)/fe-fast demo van-der-pol

test: $(VENV)/.test $(VENV)/.libraries
	$(PYTEST) -m "not slow and not large"

test-all: $(VENV)/.test $(VENV)/.libraries
	$(PYTEST)

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror csrc/* fe_fast/export/c/*

bench: $(VENV)/.bench $(VENV)/.peers $(VENV)/.libraries
	$(BIN)/python -m benchmarks

accuracy: $(VENV)/.test
	$(BIN)/python -m benchmarks.accuracy

triton-compile: $(VENV)/.built
	$(INSTALL) --upgrade --no-deps --target build/oldest-triton triton==$(OLDEST_TRITON)
	$(BIN)/python -m benchmarks.compile_kernels
	PYTHONPATH=build/oldest-triton $(BIN)/python -m benchmarks.compile_kernels

sanitize: $(VENV)/.test
	scripts/test_build.sh $(BIN)/python sanitized

clang: $(VENV)/.test
	scripts/test_build.sh $(BIN)/python clang

install-check: $(VENV)/.built
	scripts/check_installs.sh $(BIN)/python

gpu:
	scripts/test_build.sh $(PYTHON) gpu

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.built: $(SOURCES) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

# The dependencies of one extra.
$(VENV)/.test $(VENV)/.lint $(VENV)/.bench $(VENV)/.peers: $(VENV)/.%: $(VENV)/.built
	$(INSTALL) $$($(BIN)/python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']['$*'])")
	touch $@

# Their pins clash with ours, and the parts that `accelerate` is tested against need none of their dependencies.
$(VENV)/.libraries: | $(BIN)/python
	$(INSTALL) --no-deps FunctionEncoder==0.2.0 neuromancer==1.5.6
	touch $@
