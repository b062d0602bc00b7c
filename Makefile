# With PYTHON=/path/to/python, the targets use that interpreter as it is and install nothing. See docs/building.md.

ifeq ($(origin PYTHON),undefined)
PYTHON := .venv/bin/python
ENVIRONMENT := .venv/installed
endif

# On a GPU, torch must be built for the toolkit's major version, and 2.10 is PyPI's last release for CUDA 12.
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep '^GPU')
HAS_CUDA_12 = $(shell $(if $(CUDA_HOME),$(CUDA_HOME)/bin/)nvcc --version 2>/dev/null | grep 'release 12')
TORCH ?= $(if $(HAS_GPU),$(if $(HAS_CUDA_12),torch==2.10.*,torch>=2.11),torch==2.13.0)

# Left to choose, the loader goes by torch's build, and PyPI's torch is built for CUDA even where there is no GPU.
CPU_VARIANT = $(shell echo build/*-cpu-*)
CUDA_VARIANTS = $(shell ls -d build/*-cu[0-9]* 2>/dev/null)
LOCAL = LOCAL_KERNELS='org/mamba3=$(CURDIR)/$(if $(and $(HAS_GPU),$(CUDA_VARIANTS)),,$(CPU_VARIANT))'
# Without a GPU nothing could run the CUDA variant, and it takes minutes to compile.
RUNNABLE = $(if $(HAS_GPU),,--backend cpu)

.PHONY: environment build runnable test test-built test-hub test-newer test-vllm demo lint time-build release dist publish rename clean
.PHONY: sanitize sanitize-built test-as-card report

build: environment
	$(PYTHON) -m tools.builder $(BUILD_FLAGS)

runnable: environment
	$(PYTHON) -m tools.builder $(RUNNABLE) $(BUILD_FLAGS)

test: runnable
	$(LOCAL) $(PYTHON) -m pytest $(TEST_FLAGS)

# Building first would replace the variants of a release.
test-built: environment
	$(LOCAL) $(PYTHON) -m pytest $(TEST_FLAGS)

# Like test-built, but as kernel-builder runs the kernels_ci tests.
test-hub: environment
	$(PYTHON) -m tools.hub_tests $(CPU_VARIANT) $(TEST_FLAGS)

# The newer transformers and kernels, beside a torch that is built for CUDA and sees no GPU, as in the workflows.
# It is installed without bytecode, which is kept once made, or each new process would compile torch again.
NEWER := .cache/newer
IN_NEWER = CUDA_VISIBLE_DEVICES= LOCAL_KERNELS='org/mamba3=$(CURDIR)/$(CPU_VARIANT)' PYTHONDONTWRITEBYTECODE= \
  PYTHONPYCACHEPREFIX='$(CURDIR)/$(NEWER)/bytecode' $(NEWER)/bin/python
LOADER_TESTS = $(shell grep -rlE '^from kernels |^from support.kernelized |importorskip."transformers' tests \
  --include='test_*.py' --exclude-dir=tools) tests/tools/test_publish.py::test_the_package_runs_from_an_empty_cache
test-newer: runnable $(NEWER)/installed
	$(IN_NEWER) -c 'import torch, transformers; assert torch.version.cuda and transformers.utils.is_kernels_available()'
	$(IN_NEWER) -m pytest $(LOADER_TESTS) $(TEST_FLAGS)

# The real engine on the CPU. Each engine imports thousands of modules, so their bytecode must be kept.
VLLM := .cache/vllm
test-vllm: runnable $(VLLM)/installed
	CUDA_VISIBLE_DEVICES= LOCAL_KERNELS='org/mamba3=$(CURDIR)/$(CPU_VARIANT)' PYTHONDONTWRITEBYTECODE= \
	  $(VLLM)/bin/python -m pytest tests/engine $(TEST_FLAGS)

# A variant of its own: racecheck needs every lane to arrive at the barriers, and a report needs line numbers.
SANITIZE_FOLDER ?= .cache/sanitize
SANITIZE = LOCAL_KERNELS='org/mamba3=$(abspath $(SANITIZE_FOLDER))' PYTHONPATH="tests$${PYTHONPATH:+:$$PYTHONPATH}" \
  $(PYTHON) -m sanitize.run --logs $(SANITIZE_FOLDER)/logs $(SANITIZE_FLAGS) \
  $(if $(SANITIZE_TOOLS),--tools $(SANITIZE_TOOLS)) $(if $(SANITIZE_DRIVERS),--drivers $(SANITIZE_DRIVERS))

sanitize: environment
	$(if $(HAS_GPU),,$(error compute-sanitizer needs a CUDA device))
	$(PYTHON) -m tools.builder --backend cuda -D MAMBA3_EVERY_LANE_ARRIVES --nvcc-flags=-lineinfo \
	  --output $(SANITIZE_FOLDER)/build $(BUILD_FLAGS)
	$(SANITIZE)

sanitize-built: environment
	$(SANITIZE)

# The kernels' tests as an older card would run them: its sources, assembled for the card in use, and its plans.
AS_CARD ?= 8.0
AS_CARD_SMS ?= 108
AS_CARD_FOLDER ?= .cache/as-card
THIS_CARD = $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader | head -1)
KERNEL_TESTS ?= $(addprefix tests/,scan decode layer serving mamba1 mamba2 conv norm mix_streams swiglu matvec loss)

test-as-card: environment
	$(if $(HAS_GPU),,$(error the kernels' tests need a CUDA device))
	$(PYTHON) -m tools.builder --backend cuda --card $(THIS_CARD) --as-card $(AS_CARD) \
	  --output $(AS_CARD_FOLDER)/build $(BUILD_FLAGS)
	LOCAL_KERNELS='org/mamba3=$(abspath $(AS_CARD_FOLDER))' MAMBA3_PLAN_FOR=$(AS_CARD),$(AS_CARD_SMS) \
	  $(PYTHON) -m pytest -m gpu $(KERNEL_TESTS) $(TEST_FLAGS)

# For the owner of a card that has not run the kernels.
report: environment
	$(if $(HAS_GPU),,$(error a report needs a CUDA device))
	$(PYTHON) -m tools.builder --card $(THIS_CARD) $(BUILD_FLAGS)
	LOCAL_KERNELS='org/mamba3=$(CURDIR)' $(PYTHON) -m tools.card_report --pytest '$(KERNEL_TESTS) $(TEST_FLAGS)'

demo: runnable
	$(LOCAL) $(PYTHON) examples/demo.py

lint: environment
	$(PYTHON) -m tools.check_config
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	find mamba3_cuda torch-ext -regextype egrep -regex '.*\.(cpp|cu|cuh|h)' -print0 | \
	  PATH="$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("scripts"))'):$$PATH" \
	  xargs -0 clang-format --dry-run --Werror

BUILD_BUDGET ?= 600
time-build: environment
	@scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && start=$$(date +%s) && \
	  $(PYTHON) -m tools.builder --backend cuda --card 8.0 --card 9.0 -j2 $(BUILD_FLAGS) \
	    --cache "$$scratch" --output "$$scratch/build" && \
	  seconds=$$(($$(date +%s) - start)) && \
	  echo "A clean build for sm_80 and sm_90a took $$seconds s with two jobs. The budget is $(BUILD_BUDGET) s." && \
	  test $$seconds -le $(BUILD_BUDGET)

release: environment
	$(PYTHON) -m tools.release $(RELEASE_FLAGS)

dist: environment
	$(PYTHON) -m tools.dist

publish: environment
	$(PYTHON) -m tools.publish $(if $(REPO),--repo '$(REPO)') --dry-run
	$(LOCAL) $(PYTHON) -m pytest -q -m kernels_ci
	$(if $(DRY_RUN),,$(PYTHON) -m tools.publish $(if $(REPO),--repo '$(REPO)'))

# build.toml holds the repository's name. This carries a new one into the docs, examples and tests too.
rename:
	@echo '$(REPO)' | grep -Eqx '[[:alnum:]_.-]+/[[:alnum:]_.-]+' || { echo 'usage: make rename REPO=owner/mamba3'; exit 1; }
	old=$$(sed -n 's/^hub.repo-id = "\(.*\)"/\1/p' build.toml) && \
	  git grep -lzwF "$$old" | xargs -0 sed -i "s|\b$$old\b|$(REPO)|g"

clean:
	rm -rf build dist .cache/build

environment: $(ENVIRONMENT)

.venv/installed: tools/requirements.txt tools/requirements-integration.txt
	test -x .venv/bin/python || python3 -m venv .venv
	.venv/bin/python -m pip install --disable-pip-version-check --quiet '$(TORCH)' $(addprefix -r ,$^)
	touch $@

$(NEWER)/installed: tools/requirements.txt tools/requirements-newer.txt
	test -x $(NEWER)/bin/python || python3 -m venv $(NEWER)
	$(NEWER)/bin/python -m pip install --disable-pip-version-check --quiet --no-compile torch==2.14.1 -r $<
	$(NEWER)/bin/python -m pip install --disable-pip-version-check --quiet --no-compile -r tools/requirements-newer.txt
	touch $@

# It sees the packages of $(PYTHON) behind its own, torch among them. vLLM's compiled half is for CUDA, and goes.
SITE_PACKAGES = -c 'import site; print(site.getsitepackages()[0])'
INSTALL_IN_VLLM = $(VLLM)/bin/python -m pip install --disable-pip-version-check --quiet --no-compile --no-warn-conflicts
$(VLLM)/installed: tools/requirements-vllm.txt $(ENVIRONMENT)
	$(PYTHON) -m venv --clear --without-pip $(VLLM)
	$(PYTHON) $(SITE_PACKAGES) > "$$($(VLLM)/bin/python $(SITE_PACKAGES))/borrowed.pth"
	$(INSTALL_IN_VLLM) -r $<
	$(INSTALL_IN_VLLM) --no-deps vllm==0.33.0 xgrammar==0.2.8 compressed-tensors==0.17.0
	find "$$($(VLLM)/bin/python $(SITE_PACKAGES))/vllm" \( -name '*.so' -o -name vllm-rs \) -delete
	touch $@
