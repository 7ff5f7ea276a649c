PYTHON ?= python3
BIN := .venv/bin

.PHONY: docs demo test versions lint bench chaos soak

demo: .venv/installed
	$(BIN)/queue-bridge demo

test: lint
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

versions: .venv/installed
	$(BIN)/pytest -m versions

docs: .venv/installed
	$(BIN)/python -m tests.config.page

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/installed
	$(BIN)/python -m bench $(ARGS)

chaos: .venv/installed
	$(BIN)/python -m tests.chaos $(ARGS)

soak: .venv/installed
	$(BIN)/python -m tests.chaos --soak 20 $(ARGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
