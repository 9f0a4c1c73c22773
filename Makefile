PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ANSWERS := build/llvm-answers
PYTEST := $(BIN)/python -m pytest -n auto --dist worksteal --llvm-answers=$(ANSWERS)
REST := slow or frameworks

# The first Python that already has these modules, so that a GPU machine with no network installs nothing.
python_with = $(shell for p in $(BIN)/python $(PYTHON); do $$p -c 'import $(1)' 2>/dev/null && echo $$p && break; done)
DEPENDENCIES := numba, numpy, cloudpickle, platformdirs

.PHONY: demo test test-all test-platforms test-gpu lint lint-workflows bench bench-math bench-gpu bench-launch bench-dask bench-polars bench-training accuracy docs clean

demo: $(VENV)/.package
	@$(BIN)/python examples/scale_relu.py

# The quick tests, which need neither torch nor JAX.
test: $(VENV)/.dev
	@rm -rf $(ANSWERS)  # an earlier run may have had other sources
	@$(BIN)/python -m compileall -q gompute_py backends tests/standins  # for the many processes that the tests start
	$(PYTEST) -m 'not ($(REST))'

# The quick tests, and then all the others.
test-all: test $(VENV)/.frameworks $(VENV)/.financepy
	$(PYTEST) -m '$(REST)'

# A sample under Wine, under QEMU, on Python 3.14 and 3.14t, and on the oldest numba. PLATFORMS picks some.
test-platforms: $(VENV)/.dev
	$(BIN)/python -m scripts.platforms $(PLATFORMS)

# The smoke set and then the conformance suite, on real hardware. It fails if there is no GPU.
test-gpu:
	$(eval READY := $(call python_with,$(DEPENDENCIES); import pytest))
	$(if $(READY),,$(MAKE) $(VENV)/.dev $(VENV)/.frameworks)
	$(or $(READY),$(BIN)/python) -m tests.smoke; smoke=$$?; \
	$(or $(READY),$(BIN)/python) -m pytest --gpu -rfEs tests/conformance && exit $$smoke

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-workflows: build/actionlint/bin/actionlint
	$<

build/actionlint/bin/actionlint:
	micromamba create --yes --quiet --prefix build/actionlint --channel conda-forge actionlint

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.compare --arrays aligned --json build/aligned.json --chart build/aligned.svg
	$(BIN)/python -m benchmarks.compare
	$(BIN)/python -m benchmarks.costs
	$(BIN)/python -m benchmarks.small_calls
	$(BIN)/python -m benchmarks.operations
	$(BIN)/python -m benchmarks.raw_kernels
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.compile_time
	$(BIN)/python -m benchmarks.layouts
	$(BIN)/python -m benchmarks.axes
	$(BIN)/python -m benchmarks.axes --scaling

bench-math: $(VENV)/.bench
	$(BIN)/python -m benchmarks.math_functions
	$(BIN)/python -m benchmarks.special_functions
	$(BIN)/python -m benchmarks.random_numbers

# On real hardware, beside whichever of CuPy, numba-cuda and torch are installed. It fails if there is no GPU.
bench-gpu:
	$(eval READY := $(call python_with,$(DEPENDENCIES)))
	$(if $(READY),,$(MAKE) $(VENV)/.package)
	$(or $(READY),$(BIN)/python) benchmarks/gpu.py

bench-launch: $(VENV)/.dev
	$(BIN)/python -m benchmarks.launch

bench-dask: $(VENV)/.dev
	$(BIN)/python -m benchmarks.dask_memory

bench-polars: $(VENV)/.frameworks
	$(BIN)/python -m benchmarks.polars_queries

bench-training: $(VENV)/.frameworks
	$(BIN)/python -m benchmarks.training

accuracy: $(VENV)/.dev
	$(BIN)/python -m scripts.accuracy

docs: $(VENV)/.dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

clean:
	rm -rf $(VENV) build dist site

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.package: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

# The tests run some of its functions. Its own requirements pin other versions of numba and NumPy.
$(VENV)/.financepy: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps financepy==1.1.2
	@touch $@

$(VENV)/.dev $(VENV)/.frameworks $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
