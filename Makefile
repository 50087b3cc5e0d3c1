PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check --quiet
PYTEST := $(BIN)/python -m pytest -q -n auto --dist worksteal
ON_STANDIN := OPGEN_TEST_BACKENDS=cuda $(BIN)/python tests/cuda/standin.py $(PYTEST)

.PHONY: run test test-all test-more test-oldest test-gpu lint generate bench setup-all

run: $(VENV)/.base
	$(BIN)/opgen build
	$(BIN)/python examples/backends.py

test: $(VENV)/.test
	$(PYTEST) -m "not slow and not exhaustive and not peers"

test-all: test test-more test-oldest

# What `test` leaves out, and then the shared suites on `cuda`, over the stand-in driver: all of
# them with PyCUDA as the compiler, and the founding ops and the device arrays with NVRTC.
test-more: $(VENV)/.peers $(VENV)/.pycuda $(VENV)/.zig
	$(PYTEST) -m "slow or exhaustive or peers" --durations=10
	OPGEN_CUDA_COMPILER=pycuda $(ON_STANDIN) -m "not exhaustive and not peers" \
	    -k "(test_every_op.py and not each_branch) or gpu" \
	    tests/test_every_op.py tests/library tests/kernels
	OPGEN_CUDA_COMPILER=pycuda $(ON_STANDIN) tests/gpu
	OPGEN_CUDA_COMPILER=nvrtc $(ON_STANDIN) tests/gpu tests/library/test_founding_ops.py

# The PyTorch bridge, on the oldest release that pyproject.toml admits.
test-oldest: $(VENV)/.oldest
	$(VENV)/oldest/bin/python -m pytest -q -n auto --dist worksteal -m "not exhaustive" \
	    $(filter-out %smollm2.py,$(wildcard tests/bridges/test_torch_*.py))

# On a host with a GPU: the tests, compute-sanitizer and the benchmark, with a report.
test-gpu: $(VENV)/.peers $(VENV)/.pycuda
	$(BIN)/python scripts/gpu_report.py

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/opgen build --check

generate: $(VENV)/.base
	$(BIN)/opgen build
	$(BIN)/python -c "from opgen.tools.listing import reference_page as p; print(p(), end='')" \
	    > docs/ops.md

bench: $(VENV)/.peers
	$(BIN)/python -m benchmarks

# With `make -j`, the long steps overlap, and one pip at a time writes to each venv.
setup-all: $(VENV)/.lint $(VENV)/.pycuda $(VENV)/.oldest $(VENV)/.zig

# Two `venv` commands race to make $(VENV), and the loser fails, so every step waits for this one.
$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(PIP) install -e .
	$(BIN)/python -m compileall -q opgen generated
	touch $@

$(VENV)/.test: $(VENV)/.base
	$(PIP) install -e ".[test]"
	touch $@

# Only benchmarks/liger.py looks in $(VENV)/liger. PyTorch imports Triton wherever it finds it.
$(VENV)/.peers: $(VENV)/.test
	$(PIP) install torch==2.13.0 "dask[array,distributed]" jax flatbuffers "transformers==5.17.*" \
	    onnx onnxruntime
	$(PIP) install --no-deps --upgrade --target $(VENV)/liger liger-kernel==0.8.7 \
	    "triton==3.9.0; sys_platform == 'linux' and python_version >= '3.11'"
	touch $@

# In the venv itself, ziglang would be a compiler for the tests that must find none.
$(VENV)/.zig: | $(BIN)/python
	$(PIP) install --no-compile --upgrade --target $(VENV)/zig "ziglang==0.17.*"
	touch $@

# PyPI has only a CUDA build of it, which takes 7 GB.
$(VENV)/.oldest: pyproject.toml | $(BIN)/python
	$(PYTHON) -m venv $(VENV)/oldest
	$(VENV)/oldest/bin/python -m pip --disable-pip-version-check --quiet install --no-compile \
	    --no-cache-dir torch==2.10.0 pytest-xdist -e .
	touch $@

$(VENV)/.lint: $(VENV)/.peers
	$(PIP) install "ruff==0.17.8" "mypy==2.5.0" types-PyYAML
	touch $@

# Building PyCUDA takes three minutes, so its wheels outlive the venv.
WHEELS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/opgen-wheels/$(shell $(BIN)/python -c \
    "import sys; print(sys.implementation.cache_tag)")

$(VENV)/.wheels: scripts/pycuda_wheels.sh $(VENV)/.base
	scripts/pycuda_wheels.sh "$(WHEELS)" $(BIN)/python
	touch $@

$(VENV)/.pycuda: $(VENV)/.wheels | $(VENV)/.lint
	$(PIP) install --no-index --find-links "$(WHEELS)" pycuda
	touch $@
