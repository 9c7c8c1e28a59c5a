# PYTHON must be 3.11 to 3.13. ARGS goes to the run or to pytest; the run is the context sweep unless ARGS names another.
PYTHON ?= python3
VENV ?= .venv

.PHONY: run test test-slow test-colab lint record

run: $(VENV)/installed
	$(VENV)/bin/python -m tokattn.run $(if $(findstring experiment=,$(ARGS)),,+experiment=context_sweep) $(ARGS)

test: $(VENV)/installed-dev
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 4 -m "not slow and not colab" $(ARGS)

test-slow: $(VENV)/installed-dev
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 4 -m slow $(ARGS)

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
	$(VENV)/bin/pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(VENV)/bin/pip install --quiet --editable ".[dev,explore,slurm]"
	touch $@
