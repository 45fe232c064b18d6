# make setup      build .venv with the project and its development tools; every target below does this first
# make bench      check, then time, on this machine. ARGS goes to `gpt2rt bench`
# make test       the Python tests. ARGS goes to pytest
# make lint       ruff, clang-format, mypy and the import rules
# make sanitize   the C++ tests under ASan and UBSan (needs no setup)
# make oldest     the kernels' compilation and the integration, on the oldest Triton and transformers that we support
# make gpu        the GPU tests and benchmarks, with no network; reports go to RESULTS
#
# With VENV= (empty), nothing is installed: the extensions are built in place and PYTHON's own packages are used.

PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
RESULTS ?= build/results

unexport PYTHONDONTWRITEBYTECODE  # packages are installed uncompiled, so each import would compile them anew

CORE := $(wildcard csrc/*.h csrc/*/*)
CPP := $(filter %.cpp %.h,$(CORE) $(wildcard tests/cpp/* benches/*))
OLDEST_TESTS := $(shell find tests -name 'test_compile*.py') $(wildcard tests/integrations/transformers)

ifeq ($(VENV),)
  RUN := $(PYTHON)
  export PYTHONPATH := $(CURDIR):$(CURDIR)/kernels$(if $(PYTHONPATH),:$(PYTHONPATH))
else
  BIN := $(VENV)/bin/
  RUN := $(BIN)python
  READY := $(VENV)/.built
endif

.PHONY: setup bench test lint sanitize oldest gpu gpu-test gpu-bench gpu-kernels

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

# The newer hub client registers a pytest plug-in that the older one lacks.
oldest: setup build/oldest/.installed
	PYTHONPATH=$(CURDIR)/build/oldest:$$PYTHONPATH OMP_NUM_THREADS=1 \
		$(RUN) -m pytest -p no:huggingface_hub --numprocesses $(WORKERS) --dist loadfile -m "not hub" $(OLDEST_TESTS) $(ARGS)

gpu: setup
	$(RUN) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'PyTorch sees no CUDA GPU')"
	HF_HUB_OFFLINE=1 $(MAKE) --keep-going --jobs 1 gpu-test gpu-bench gpu-kernels

gpu-test:
	$(RUN) -m pytest -m "gpu and not hub" --continue-on-collection-errors --junitxml $(RESULTS)/tests.xml

# A process for each suite, because a kernel's fault ends its process's use of the GPU.
gpu-bench:
	status=0; for suite in train decode benches/bench_transformers.py; do \
		$(RUN) -m gpt2rt bench $$suite --device cuda --random-weights \
			--out $(RESULTS)/$$(basename $$suite .py).json $(ARGS) || status=1; \
	done; exit $$status

gpu-kernels:
	@mkdir -p $(RESULTS)
	$(RUN) -m pytest benches -m gpu --random-weights --benchmark-json $(RESULTS)/kernels.json

$(VENV)/.installed: pyproject.toml setup.py constraints.txt
	@$(PYTHON) -c "import sys; sys.exit(0 if sys.version_info >= (3, 11) else 'PYTHON must be 3.11 or later')"
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install --no-compile --constraint constraints.txt --editable ".[dev]"
	@touch $@

# Put in front of the environment's own versions, so that no second PyTorch is needed.
build/oldest/.installed: constraints-oldest.txt | setup
	rm -rf $(@D)
	$(RUN) -m pip install --no-compile --target $(@D) --requirement $<
	@touch $@

# The install has just built the extensions, unless a source is newer than it.
$(VENV)/.built: $(CORE) | $(VENV)/.installed
	@if [ -n "$$(find csrc -newer $(VENV)/.installed)" ]; then $(RUN) setup.py --quiet build_ext --inplace; fi
	@touch $@
