# PYTHON is read only when VENV is created.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test check

demo: $(VENV)/has-local
	$(BIN)/rerank-harness demo

# One OpenMP thread a worker: the workers already occupy every core.
test: $(VENV)/has-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

check: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-local $(VENV)/has-dev: $(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --prefer-binary --editable ".[$*]"
	touch $@
