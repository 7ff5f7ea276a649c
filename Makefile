PYTHON ?= python3
BIN := .venv/bin

.PHONY: docs demo test versions lint bench chaos soak

demo: .venv/installed
	$(BIN)/queue-bridge demo

# The tests start the command thousands of times. Compiled first, it starts faster even where Python writes no bytecode.
# Many tests wait more than they compute, so three processes suit two cores.
test: lint
	$(BIN)/python -m compileall -q bridge
	$(BIN)/pytest --numprocesses=3 --dist=loadfile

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
