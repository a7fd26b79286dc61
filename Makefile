# Every target first makes a virtual environment, and installs what it needs there.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test test-peers lint bench clean

run: $(VENV)/installed-base
	$(BIN)/deuteron train -n 2

test: $(VENV)/installed-test
	$(BIN)/pytest

test-peers: $(VENV)/installed-test $(VENV)/installed-peers
	$(BIN)/pytest tests/peers

lint: $(VENV)/installed-test $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# `make bench NAMES=reference_step` runs only that one.
bench: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks $(NAMES)

clean:
	rm -rf $(VENV) build dist *.egg-info .*_cache .hypothesis

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -e ".$(if $(filter base,$*),,[$*])"
	touch $@
