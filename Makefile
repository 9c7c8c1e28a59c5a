# PYTHON must be 3.15 or 3.13. ARGS goes to the run or to pytest; the run is the context sweep unless ARGS names another.
PYTHON ?= python3
VENV ?= .venv
TARGET_VENV ?= .venv-target
# More requirements for a new environment, such as an older JAX.
PINS ?=

.PHONY: run test test-slow test-target test-colab lint record

run: $(VENV)/installed
	$(VENV)/bin/python -m tokattn.run $(if $(findstring experiment=,$(ARGS)),,+experiment=context_sweep) $(ARGS)

test: $(VENV)/installed-dev
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 4 -m "not slow and not target and not colab" $(ARGS)

test-slow: $(VENV)/installed-dev
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 4 -m slow $(ARGS)

# It has an environment of its own: where there is no GPU, the CUDA plugin slows every start of JAX.
test-target: $(TARGET_VENV)/installed-target $(TARGET_VENV)/driver
	JAX_PLATFORMS=cpu LD_LIBRARY_PATH=$(abspath $(TARGET_VENV))/driver/cuda-compat \
	XLA_FLAGS= JAX_DEFAULT_MATMUL_PRECISION=default \
	$(TARGET_VENV)/bin/python -m pytest -n auto --maxprocesses 4 -m target tests/target $(ARGS)

test-colab: $(VENV)/installed-dev
	$(VENV)/bin/python -m pytest -m colab tests/experiments/test_notebook.py $(ARGS)

lint: $(VENV)/installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

record: $(VENV)/installed
	$(VENV)/bin/python scripts/record_experiments.py $(ARGS)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable . $(PINS)
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(VENV)/bin/pip install --quiet --editable ".[dev,explore,slurm]"
	touch $@

$(TARGET_VENV)/installed-target: pyproject.toml
	$(PYTHON) -m venv $(TARGET_VENV)
	$(TARGET_VENV)/bin/pip install --quiet --editable ".[target]" hypothesis pytest pytest-xdist
	touch $@

$(TARGET_VENV)/driver: | $(TARGET_VENV)/installed-target
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge cuda-compat
