# make setup      build .venv with the project and its development tools; every target below does this first
# make bench      check, then time, on this machine. ARGS goes to `gpt2rt bench`
# make test       the Python tests. ARGS goes to pytest
# make lint       ruff, clang-format, mypy and the import rules
# make sanitize   the C++ tests under ASan and UBSan (needs no setup)
# make gpu        the GPU tests and benchmarks, with no network; reports go to RESULTS
#
# With VENV= (empty), nothing is installed: the extensions are built in place and PYTHON's own packages are used.

PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
RESULTS ?= build/results

CORE := $(wildcard csrc/*/*)
CPP := $(filter %.cpp %.h,$(CORE) $(wildcard tests/cpp/* benches/*))

ifeq ($(VENV),)
  RUN := $(PYTHON)
  export PYTHONPATH := $(CURDIR):$(CURDIR)/kernels$(if $(PYTHONPATH),:$(PYTHONPATH))
else
  BIN := $(VENV)/bin/
  RUN := $(BIN)python
  READY := $(VENV)/.built
endif

.PHONY: setup bench test lint sanitize gpu gpu-test gpu-bench gpu-kernels

setup: $(READY)
	$(if $(VENV),@:,$(RUN) setup.py --quiet build_ext --inplace)

bench: setup
	$(RUN) -m gpt2rt bench $(ARGS)

test: setup
	OMP_NUM_THREADS=1 $(RUN) -m pytest --numprocesses $(WORKERS) --dist loadfile $(ARGS)

lint: setup
	$(BIN)ruff check
	$(BIN)ruff format --check
	$(BIN)clang-format --dry-run --Werror $(CPP)
	$(BIN)mypy
	$(BIN)lint-imports

sanitize:
	$(MAKE) -C tests/cpp --jobs $(WORKERS) sanitize

gpu: setup
	$(RUN) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'PyTorch sees no CUDA GPU')"
	HF_HUB_OFFLINE=1 $(MAKE) --keep-going --jobs 1 gpu-test gpu-bench gpu-kernels

gpu-test:
	$(RUN) -m pytest -m "gpu and not hub" --continue-on-collection-errors --junitxml $(RESULTS)/tests.xml

gpu-bench:
	$(RUN) -m gpt2rt bench decode train benches/bench_transformers.py --device cuda --random-weights \
		--out $(RESULTS)/bench.json

gpu-kernels:
	@mkdir -p $(RESULTS)
	$(RUN) -m pytest benches -m gpu --random-weights --benchmark-json $(RESULTS)/kernels.json

$(VENV)/.installed: pyproject.toml setup.py constraints.txt
	@$(PYTHON) -c "import sys; sys.exit(0 if sys.version_info >= (3, 11) else 'PYTHON must be 3.11 or later')"
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install --no-compile --constraint constraints.txt --editable ".[dev]"
	@touch $@

# The install has just built the extensions, unless a source is newer than it.
$(VENV)/.built: $(CORE) | $(VENV)/.installed
	@if [ -n "$$(find csrc -newer $(VENV)/.installed)" ]; then $(RUN) setup.py --quiet build_ext --inplace; fi
	@touch $@
