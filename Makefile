PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check --quiet
PYTEST := $(BIN)/python -m pytest -q -n auto --dist worksteal
ON_STANDIN := OPGEN_TEST_BACKENDS=cuda $(BIN)/python tests/cuda/standin.py $(PYTEST)

.PHONY: run test test-all test-more test-gpu lint generate bench setup-all

run: $(VENV)/.base
	$(BIN)/opgen build
	$(BIN)/python examples/backends.py

test: $(VENV)/.test
	$(PYTEST) -m "not exhaustive and not peers"

test-all: test test-more

# What `test` leaves out, and then the shared suites on `cuda`, over the stand-in driver: all of
# them with PyCUDA as the compiler, and the founding ops and the device arrays with NVRTC.
test-more: $(VENV)/.peers $(VENV)/.pycuda
	$(PYTEST) -m "exhaustive or peers" --durations=10
	OPGEN_CUDA_COMPILER=pycuda $(ON_STANDIN) -m "not exhaustive and not peers" \
	    -k "test_every_op.py or (cuda and not sim)" tests/test_every_op.py tests/library tests/kernels
	OPGEN_CUDA_COMPILER=pycuda $(ON_STANDIN) tests/gpu
	OPGEN_CUDA_COMPILER=nvrtc $(ON_STANDIN) tests/gpu tests/library/test_founding_ops.py

# On a host with a GPU: the tests, compute-sanitizer and the benchmark, with a report.
test-gpu: $(VENV)/.peers $(VENV)/.pycuda
	$(BIN)/python scripts/gpu_report.py

lint: $(VENV)/.peers $(VENV)/.lint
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

setup-all: $(VENV)/.peers $(VENV)/.lint $(VENV)/.pycuda

$(VENV)/.base: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) install -e .
	$(BIN)/python -m compileall -q opgen generated
	touch $@

$(VENV)/.test: $(VENV)/.base
	$(PIP) install -e ".[test]"
	touch $@

# Only benchmarks/liger.py looks in $(VENV)/liger. PyTorch imports Triton wherever it finds it.
$(VENV)/.peers: $(VENV)/.test
	$(PIP) install torch==2.13.0 "dask[array,distributed]" jax
	$(PIP) install --no-deps --upgrade --target $(VENV)/liger liger-kernel==0.8.7 \
	    "triton==3.9.0; sys_platform == 'linux' and python_version >= '3.11'"
	touch $@

$(VENV)/.lint: $(VENV)/.base
	$(PIP) install "ruff==0.17.8" "mypy==2.5.0" types-PyYAML
	touch $@

# Building PyCUDA takes three minutes, so its wheels outlive the venv.
WHEELS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/opgen-wheels/$(shell $(BIN)/python -c \
    "import sys; print(sys.implementation.cache_tag)")

$(VENV)/.pycuda: scripts/pycuda_wheels.sh $(VENV)/.base
	scripts/pycuda_wheels.sh "$(WHEELS)" $(BIN)/python
	$(PIP) install --no-index --find-links "$(WHEELS)" pycuda
	touch $@
