PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test test-slow lint install

demo: $(INSTALLED)
	$(BIN)/elastic profile --model resnet50 --dataset food101
	$(BIN)/elastic fit
	$(BIN)/elastic replay examples/trace.csv

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not slow and not gpu'

# One at a time: these time real workers.
test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "elastic needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@
