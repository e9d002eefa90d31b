PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench soak bytecode

demo: .venv-demo/.ready
	.venv-demo/bin/gpujobs demo

test: bytecode
	$(BIN)/pytest -n 2 $(ARGS)

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: bytecode
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/.ready
	$(BIN)/python -m benchmarks.soak $(ARGS)

# As an installed package has. Where Python may not write it, every worker would compile the source anew.
bytecode: .venv/.ready
	$(BIN)/python -m compileall -q gpujobs benchmarks tests

.venv-demo/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

.venv/.ready: pyproject.toml requirements-dev.txt build-constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "pip>=26"
	$(BIN)/pip install --quiet --build-constraint build-constraints.txt \
		--requirement requirements-dev.txt --editable .
	touch $@
