# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
PYTEST_FLAGS := --quiet --numprocesses auto --maxprocesses 8 --dist worksteal
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest $(PYTEST_FLAGS)
SKIP_TRITON := -m "not interpreted and not compiled"

# The current release, and the one that comes with torch 2.11. Each has a folder of its own.
TRITON := $(VENV)/triton-3.9.0
OLDEST_TRITON := $(VENV)/triton-3.6.0

# Avalanche needs torchvision, and so another torch than constraints.txt has.
AVALANCHE := $(VENV)/avalanche
AVALANCHE_TESTS := tests/integrations/test_avalanche.py

# These ask for torchvision too, but do not import it for what we test. So pip is not to resolve them.
CURVATURE := curvlinops-for-pytorch==3.0.1 laplace-torch==0.5.1 backpack-for-pytorch==1.7.1 \
	einconv==0.1.0 einops==0.8.2 linear-operator==0.6.1 unfoldNd==0.2.3

# The oldest torch that pyproject.toml allows, and the newest that pip can get.
OLDEST_TORCH := $(shell sed -n 's/^dependencies = .*"torch>=\([0-9.]*\).*/\1/p' pyproject.toml)
TORCH_oldest := torch==$(OLDEST_TORCH)
TORCH_newest := torch
TEST_PACKAGES := hypothesis pytest pytest-xdist torchdiffeq "torchjd[quadprog-projector]"

.PHONY: demo test test-slow test-all device-test torch-matrix integration-test \
	avalanche-test triton-check triton-matrix gpu-kernel-check gpu-kernel-test \
	gpu-kernel-registers gpu-kernel-matrix lint docs bench wheel-check

demo: $(VENV)/has-package
	$(BIN)/backsweep demo

# Each value of each parameter, but not each mix, and no slow test: see tests/sampling.py.
test: $(VENV)/has-dev
	$(PYTEST) $(SKIP_TRITON) --quick

test-slow: $(VENV)/has-dev
	$(PYTEST) $(SKIP_TRITON) --slow

test-all: test
	$(PYTEST) $(SKIP_TRITON) --rest

# The CUDA branches, on a device in host memory. It needs a C++ compiler.
device-test: $(VENV)/has-dev
	$(PYTEST) $(SKIP_TRITON) --device=strict --sample

torch-matrix: test-on-oldest-torch test-on-newest-torch

# It installs at every run, since a newer torch may have come out.
test-on-%-torch: | $(BIN)/python
	$(PYTHON) -m venv $(VENV)/$*-torch
	$(VENV)/$*-torch/bin/python -m pip install --quiet --disable-pip-version-check --upgrade \
		$(TORCH_$*) $(TEST_PACKAGES) --editable ".[examples]"
	$(VENV)/$*-torch/bin/python -c "import torch; print('torch', torch.__version__)"
	OMP_NUM_THREADS=1 $(VENV)/$*-torch/bin/pytest $(PYTEST_FLAGS) $(SKIP_TRITON)

integration-test: $(VENV)/has-integrations $(VENV)/has-curvature
	$(PYTEST) $(SKIP_TRITON) \
		$(filter-out $(AVALANCHE_TESTS),$(wildcard tests/integrations/test_*.py))

avalanche-test: $(AVALANCHE)/has-avalanche
	OMP_NUM_THREADS=1 $(AVALANCHE)/bin/pytest --quiet $(AVALANCHE_TESTS)

# The GPU kernels without a GPU: run by the interpreter, and compiled for sm_80 and sm_90.
triton-matrix: $(VENV)/has-dev $(TRITON) $(OLDEST_TRITON)
	PYTHONPATH=$(TRITON) TRITON_INTERPRET=1 $(PYTEST) -m interpreted
	PYTHONPATH=$(TRITON) TRITON_INTERPRET=0 $(PYTEST) -m compiled
	PYTHONPATH=$(OLDEST_TRITON) TRITON_INTERPRET=0 $(PYTEST) -m compiled

# The part of that which CI has time for: each cell, arithmetic, GPU and release, not each mix.
triton-check: $(VENV)/has-dev $(TRITON) $(OLDEST_TRITON)
	PYTHONPATH=$(TRITON) TRITON_INTERPRET=1 $(PYTEST) --interpreted \
		-k "not (one_argument or vmap_hessian)"
	PYTHONPATH=$(TRITON) TRITON_INTERPRET=0 $(PYTEST) -m compiled \
		-k "sm_80 and (not every_variant or lstm-float32 or gru-bfloat16 or relu-float16)"
	PYTHONPATH=$(OLDEST_TRITON) TRITON_INTERPRET=0 $(PYTEST) -m compiled \
		-k "sm_90 and (not every_variant or projected-float64 or projected-tf32 or tanh-float32)"

# Compiled solves and cells without a GPU: each kernel runs on the strict device, and is assembled
# for sm_80 and sm_90. Only the newer Triton can interpret them, so the older one compiles them.
ON_STRICT := $(PYTEST) --device=strict -m generates_kernels --assemble=$(OLDEST_TRITON)
gpu-kernel-check: gpu-kernel-test gpu-kernel-registers

gpu-kernel-test: $(VENV)/has-dev $(TRITON) $(OLDEST_TRITON)
	PYTHONPATH=$(TRITON) $(ON_STRICT) tests/ode/test_reference_cases.py tests/compiler/backends

gpu-kernel-registers: $(VENV)/has-dev $(TRITON)
	PYTHONPATH=$(TRITON) $(BIN)/python -m benchmarks --only gpu_kernels.registers

gpu-kernel-matrix: $(VENV)/has-dev $(TRITON) $(OLDEST_TRITON)
	PYTHONPATH=$(TRITON) $(ON_STRICT)

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/has-dev
	$(BIN)/mkdocs build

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

$(VENV)/triton-%: | $(BIN)/python
	$(INSTALL) --no-deps --upgrade --target $@.part triton==$*
	mv $@.part $@

$(VENV)/has-package: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing backsweep and PyTorch into $(VENV)"
	$(INSTALL) --editable .
	@touch $@

$(VENV)/has-dev $(VENV)/has-bench $(VENV)/has-integrations: $(VENV)/has-%: $(VENV)/has-package
	$(INSTALL) --editable ".[$*]"
	@touch $@

$(VENV)/has-curvature: Makefile | $(VENV)/has-integrations
	$(INSTALL) --no-deps $(CURVATURE)
	@touch $@

$(AVALANCHE)/has-avalanche: pyproject.toml | $(BIN)/python
	$(PYTHON) -m venv $(AVALANCHE)
	$(AVALANCHE)/bin/python -m pip install --quiet --disable-pip-version-check --editable . \
		torch==2.14.1 torchvision==0.29.1 avalanche-lib==0.6.0 hypothesis pytest
	@touch $@
