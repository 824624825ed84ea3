PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# A GPU server has its own PyTorch and may have no network, so these never build .venv.
GPU_PYTHON := $(if $(filter file,$(origin PYTHON)),$(or $(wildcard $(BIN)/python),$(PYTHON)),$(PYTHON))
WHEELS_FOR ?= 3.12

.PHONY: demo test test-slow test-real test-plain compile lint install check-gpu measure-bundled wheels

demo: $(INSTALLED)
	$(BIN)/elastic profile --model resnet50 --dataset food101
	$(BIN)/elastic fit
	$(BIN)/elastic replay examples/trace.csv

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not slow and not gpu and not real'

test-slow: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'slow and not alone'
	$(BIN)/pytest -m alone

test-real: $(INSTALLED)
	@test -d "$(DATA)/traces" || { echo "Name the folder of public data: make test-real DATA=DIR"; exit 2; }
	ELASTIC_DATA="$(DATA)" $(BIN)/pytest --numprocesses 2 --dist worksteal -m real tests/real

test-plain: $(INSTALLED)
	ELASTIC_COMPILED=0 $(BIN)/pytest --numprocesses 2 -m 'not slow' tests/sched

compile: $(INSTALLED)
	$(BIN)/python -m elastic.compiled

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

check-gpu:
	$(GPU_PYTHON) benchmarks/check_gpu.py

measure-bundled:
	$(GPU_PYTHON) benchmarks/check_gpu.py --only doctor bundled --out bundled-profiles.txt

wheels:
	$(GPU_PYTHON) benchmarks/check_gpu.py --wheels-for $(WHEELS_FOR)

$(INSTALLED): pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "elastic needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@
