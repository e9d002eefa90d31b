PYTHON ?= python3
BIN := .venv/bin
CUDA_WHEELS ?= .venv-cuda
PUBLISHED ?= .venv-published
SLURM ?= .venv-slurm
STORAGE ?= .venv-storage
HUB ?= .venv-hub
TOOLKIT = $(abspath $(CUDA_WHEELS))/nvidia/cu13

.PHONY: demo test test-cupy test-published test-hub test-slurm test-hosts test-storage bench-hub gpu-evidence lint bench soak soak-queue

# Modules are compiled when first imported, since most of .venv never is. Every worker relies on that cache.
unexport PYTHONDONTWRITEBYTECODE

demo: .venv-demo/.ready
	.venv-demo/bin/gpujobs demo

test: .venv/.ready
	$(BIN)/pytest -n 2 $(ARGS)

# CUB's reductions call CUDA's runtime directly, past the stub driver, so CuPy is told not to use them.
test-cupy: .venv/.ready
	cmp -s requirements-cuda.txt $(CUDA_WHEELS)/requirements-cuda.txt || { \
		$(BIN)/pip install --quiet --no-deps --upgrade --target $(CUDA_WHEELS) --requirement requirements-cuda.txt \
		&& cp requirements-cuda.txt $(CUDA_WHEELS); }
	CUDA_PATH=$(TOOLKIT) LD_LIBRARY_PATH=$(TOOLKIT)/lib CUPY_CACHE_DIR=$(abspath $(CUDA_WHEELS))/kernels \
		CUPY_ACCELERATORS= SIMULATED_GPUS=2 PYTHONPATH=$(CURDIR)/tests/real_cupy/site \
		$(BIN)/pytest tests/real_cupy $(ARGS)

test-published: .venv/.ready
	cmp -s requirements-published.txt $(PUBLISHED)/requirements-published.txt || { \
		$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target $(PUBLISHED) \
			--requirement requirements-published.txt && cp requirements-published.txt $(PUBLISHED); }
	PYTHONPATH=$(abspath $(PUBLISHED)) $(BIN)/pytest tests/published $(ARGS)

test-hub: $(HUB)/requirements-hub.txt
	PYTHONPATH=$(abspath $(HUB)) $(BIN)/pytest tests/hub $(ARGS)

# It starts a Slurm of its own, and so needs root and Debian's slurmctld, slurmd, slurm-client and munge.
test-slurm: $(STORAGE)/requirements-storage.txt
	cmp -s requirements-slurm.txt $(SLURM)/requirements-slurm.txt || { \
		$(BIN)/pip install --quiet --no-deps --upgrade --target $(SLURM) --requirement requirements-slurm.txt \
		&& cp requirements-slurm.txt $(SLURM); }
	PYTHONPATH=$(abspath $(SLURM)):$(abspath $(STORAGE)) $(BIN)/pytest tests/slurm $(ARGS)

# Its hosts are namespaces, so it needs root, util-linux and iproute2.
test-hosts: $(STORAGE)/requirements-storage.txt
	GPUJOBS_TEST_HOSTS=1 PYTHONPATH=$(abspath $(STORAGE)) $(BIN)/pytest tests/hosts $(ARGS)

test-storage: $(STORAGE)/requirements-storage.txt
	PYTHONPATH=$(abspath $(STORAGE)) $(BIN)/pytest tests/storage $(ARGS)

$(STORAGE)/requirements-storage.txt: requirements-storage.txt .venv/.ready
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target $(STORAGE) --requirement $<
	cp $< $@

bench-hub: $(HUB)/requirements-hub.txt
	PYTHONPATH=$(abspath $(HUB)) $(BIN)/python -m benchmarks $(or $(ARGS),rows finetuning)

$(HUB)/requirements-hub.txt: requirements-hub.txt .venv/.ready
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target $(HUB) --requirement $<
	cp $< $@

# The user's own Python, since the PyTorch in .venv may have no CUDA and the machine no network.
gpu-evidence:
	$(PYTHON) -m benchmarks.gpu_evidence $(ARGS)

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.ready
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/.ready
	$(BIN)/python -m benchmarks.soak $(ARGS)

soak-queue: .venv/.ready
	$(BIN)/python -m benchmarks.soak_queue $(ARGS)

.venv-demo/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

.venv/.ready: pyproject.toml requirements-dev.txt requirements-no-deps.txt build-constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "pip>=26"
	$(BIN)/pip install --quiet --no-compile --build-constraint build-constraints.txt \
		--requirement requirements-dev.txt --editable .
	$(BIN)/pip install --quiet --no-compile --no-deps --requirement requirements-no-deps.txt
	touch $@
