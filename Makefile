# With PYTHON=/path/to/python, the targets use that interpreter as it is and install nothing. See docs/building.md.

ifeq ($(origin PYTHON),undefined)
PYTHON := .venv/bin/python
ENVIRONMENT := .venv/installed
endif

# With a GPU, pip's newest torch brings CUDA along. Without one, any torch will do, so take the tested one.
TORCH ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),torch>=2.10,torch==2.13.0)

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
	  PATH="$(dir $(PYTHON)):$$PATH" xargs -0 clang-format --dry-run --Werror

clean:
	rm -rf build .cache/build

.venv/installed: tools/requirements.txt
	test -x .venv/bin/python || python3 -m venv .venv
	.venv/bin/python -m pip install --disable-pip-version-check --quiet '$(TORCH)' -r $<
	touch $@
