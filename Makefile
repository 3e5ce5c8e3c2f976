PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
LIST ?= llm_perf_recipe_db.yml
# The version that CI tests. Override it to match your driver: make perf TORCH=torch==2.11.0
TORCH ?= torch==2.13.0
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt $(PIP_OPTIONS)
# Installed into .venv, because an isolated build would ignore the constraints.
BUILD_BACKEND := hatchling editables
# TORCH chooses torch and its CUDA packages.
UNPINNED := pip|setuptools|pytest-recipebench|torch|triton|cuda-.*|nvidia-(cu|nccl|nv).*
# One thread per process, because the workers already use every CPU.
TEST_ENV := OMP_NUM_THREADS=1 PYTHONPATH="$(CURDIR)/tests/startup$${PYTHONPATH:+:$$PYTHONPATH}"
PARALLEL_OPTIONS := -p parallel_plugin -n auto --dist loadgroup --no-loadscope-reorder

.PHONY: perf test lint gpu-check gpu-bundle constraints

perf: $(INSTALLED)
	$(BIN)/pytest -m perf --test-list $(LIST) $(ARGS)

test: $(INSTALLED)
	$(TEST_ENV) $(BIN)/pytest $(PARALLEL_OPTIONS) $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# It installs nothing, so that it runs offline in whichever environment has the GPU's torch.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(ARGS)

gpu-bundle: $(INSTALLED)
	$(BIN)/python benchmarks/gpu_bundle.py $(ARGS)

# Pins the newest releases, resolved in a new environment. Commit the result once .ci/run passes.
constraints:
	$(PYTHON) -m venv --clear dist/resolve
	dist/resolve/bin/pip install --quiet --no-compile $(TORCH)
	dist/resolve/bin/pip install --quiet --no-compile $(BUILD_BACKEND) '.[dev]'
	dist/resolve/bin/pip list --format=freeze > dist/resolve/versions.txt
	grep -Ev '^($(UNPINNED))==' dist/resolve/versions.txt > constraints.txt
	rm -r dist/resolve

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) $(TORCH)
	$(INSTALL) $(BUILD_BACKEND)
	$(INSTALL) --no-build-isolation --editable '.[dev]'
	touch $@
