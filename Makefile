# With PYTHON=/path/to/python, the targets use that interpreter as it is and install nothing. See docs/building.md.

ifeq ($(origin PYTHON),undefined)
PYTHON := .venv/bin/python
ENVIRONMENT := .venv/installed
endif

# On a GPU, torch must be built for the toolkit's major version, and 2.10 is PyPI's last release for CUDA 12.
HAS_GPU = $(shell nvidia-smi -L 2>/dev/null | grep '^GPU')
HAS_CUDA_12 = $(shell $(if $(CUDA_HOME),$(CUDA_HOME)/bin/)nvcc --version 2>/dev/null | grep 'release 12')
TORCH ?= $(if $(HAS_GPU),$(if $(HAS_CUDA_12),torch==2.10.*,torch>=2.11),torch==2.13.0)

export LOCAL_KERNELS := org/mamba3=$(CURDIR)

.PHONY: build test demo lint clean

build: $(ENVIRONMENT)
	$(PYTHON) -m tools.builder $(BUILD_FLAGS)

test: build
	$(PYTHON) -m pytest $(TEST_FLAGS)

demo: build
	$(PYTHON) examples/demo.py

lint: $(ENVIRONMENT)
	$(PYTHON) -m tools.check_config
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	find mamba3_cuda torch-ext -regextype egrep -regex '.*\.(cpp|cu|cuh|h)' -print0 | \
	  PATH="$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("scripts"))'):$$PATH" \
	  xargs -0 clang-format --dry-run --Werror

clean:
	rm -rf build .cache/build

.venv/installed: tools/requirements.txt
	test -x .venv/bin/python || python3 -m venv .venv
	.venv/bin/python -m pip install --disable-pip-version-check --quiet '$(TORCH)' -r $<
	touch $@
