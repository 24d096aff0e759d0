# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: demo test lint bench wheel-check

demo: $(VENV)/has-package
	$(BIN)/backsweep demo

test: $(VENV)/has-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks

# Run the demo from a built wheel, away from the checkout.
wheel-check: $(VENV)/has-dev
	work=$$(mktemp -d) && trap 'rm -r "$$work"' EXIT && \
	$(BIN)/python -m build --outdir "$$work" > /dev/null && \
	$(INSTALL) --no-deps --target "$$work/site" "$$work"/*.whl && \
	cd "$$work" && PYTHONPATH=site site/bin/backsweep demo

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-package: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing backsweep and PyTorch into $(VENV)"
	$(INSTALL) --editable .
	@touch $@

$(VENV)/has-dev $(VENV)/has-bench: $(VENV)/has-%: $(VENV)/has-package
	$(INSTALL) --editable ".[$*]"
	@touch $@
