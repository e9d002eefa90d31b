PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench soak

# Modules are compiled when first imported, since most of .venv never is. Every worker relies on that cache.
unexport PYTHONDONTWRITEBYTECODE

demo: .venv-demo/.ready
	.venv-demo/bin/gpujobs demo

test: .venv/.ready
	$(BIN)/pytest -n 2 $(ARGS)

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.ready
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/.ready
	$(BIN)/python -m benchmarks.soak $(ARGS)

.venv-demo/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

.venv/.ready: pyproject.toml requirements-dev.txt build-constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "pip>=26"
	$(BIN)/pip install --quiet --no-compile --build-constraint build-constraints.txt \
		--requirement requirements-dev.txt --editable .
	touch $@
