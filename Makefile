# Every target sets up what it needs in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
PIP ?= $(BIN)/python -m pip
# Broker tests mostly wait, so more workers than cores pay.
WORKERS ?= 4
# The tests start many processes, each of which would compile every module again.
unexport PYTHONDONTWRITEBYTECODE
# Each would also start threads for linear algebra, which spin while they wait.
test quick lowest chaos: export OPENBLAS_NUM_THREADS = 1
test quick lowest chaos: export OMP_NUM_THREADS = 1

.PHONY: demo test quick lowest kernels lint chaos bench

demo: .venv/.base
	$(BIN)/streamnb demo $(ARGS)

test: kernels
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup -m 'not long' $(ARGS)

quick: .venv/.dev
	$(BIN)/pytest --numprocesses auto -m 'not broker and not slow and not long' $(ARGS)

lowest: .venv/.dev
	PATH="$(CURDIR)/$(BIN):$$PATH" bash .ci/lowest $(ARGS)

# Fills Numba's cache, or every test process would compile the same kernels at the same time.
kernels: .venv/.dev
	$(BIN)/streamnb demo --no-broker --limit 64 >/dev/null
	$(BIN)/streamnb demo --no-broker --limit 500 --payments >/dev/null

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: kernels
	STREAMNB_TEST_EVERY_CALL=1 $(BIN)/pytest --numprocesses auto -m 'not broker' -k 'any_step or failed_commit'
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest --numprocesses 2 -m long
	$(BIN)/python -m tests.chaos $(ARGS)

bench: .venv/.bench
	$(BIN)/python -m benchmarks.library
	$(BIN)/python -m benchmarks.workloads
	$(BIN)/python -m benchmarks.decoding
	$(BIN)/python -m benchmarks.history speed
	$(BIN)/python -m benchmarks.history memory
	$(BIN)/python -m benchmarks.service $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(PIP) install --quiet --editable .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: pyproject.toml | $(BIN)/python
	$(PIP) install --quiet --no-compile --editable '.[$*]'
	touch $@
