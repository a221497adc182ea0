PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install -q

.PHONY: demo test test-slow test-deployment test-failover lint doc benchmark

demo: $(VENV)/has-core
	$(BIN)/python examples/quick_start.py

test: $(VENV)/has-test $(VENV)/has-pfl
	$(BIN)/python -m pytest -q -n auto --dist worksteal $(ARGS)

test-slow: $(VENV)/has-test $(VENV)/has-pfl
	$(BIN)/python -m pytest -q -n auto --dist worksteal -m slow $(ARGS)

# FLARE probes other addresses when it starts, so these tests get a loopback-only network.
test-deployment test-failover: $(VENV)/has-test $(VENV)/has-flower $(VENV)/has-nvflare
	$(BIN)/python examples/nvflare/namespace.py \
		-m pytest -q -m $(@:test-%=%) tests/flower tests/nvflare $(ARGS)

doc: $(VENV)/has-doc
	MPLBACKEND=agg $(BIN)/sphinx-build -q -W doc doc/_build

lint: $(VENV)/has-lint $(VENV)/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy sgbt
	$(BIN)/lint-imports

benchmark: $(VENV)/has-benchmark $(VENV)/has-pfl
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# pfl declares Python < 3.13 but runs on 3.14. Its dependency dm-tree has no build for 3.15.
$(VENV)/has-pfl: $(VENV)/has-test
	$(INSTALL) --ignore-requires-python 'pfl==0.6.0; python_version < "3.15"'
	touch $@

$(VENV)/has-core: setup.cfg | $(BIN)/python
	$(INSTALL) -e .
	touch $@

$(VENV)/has-%: setup.cfg | $(BIN)/python
	$(INSTALL) -e ".[$*]"
	touch $@
