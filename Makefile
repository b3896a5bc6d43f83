PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
WORKERS ?= 2
# Added to a target's command, as in: make test ARGS="-k gemma"
ARGS ?=

DEVICE ?= hpu
HPU_VENV ?= .venv-hpu
REPORTS ?= reports
# A Gaudi release: 1.24, or 1.22 with the transformers that optimum-habana needs.
STACK ?= 1.24
STACK_PYTHON ?= $(if $(filter 1.22,$(STACK)),python3.10,python3.12)
STACK_PINS := $(if $(filter 1.22,$(STACK)),constraints-gaudi-1.22.txt,constraints.txt)
STACK_VENV ?= .venv-gaudi-$(STACK)
OPTIMUM_VENV ?= .venv-optimum-habana
VLLM_VENV ?= .venv-vllm

.PHONY: check install test test_nightly test_perf test_hpu hpu_thresholds hpu_environment test_gaudi_stack
.PHONY: test_segmentation test_faults test_mutants test_peers optimum_habana_environment baselines bench lint style
.PHONY: unfinished hpu_unfinished test_vllm vllm_environment

# On a Gaudi host, only the environment that keeps Intel's torch can reach the cards.
GAUDI_HOST := $(shell command -v hl-smi)
PYTEST := $(BIN)/pytest $(if $(GAUDI_HOST),--device cpu)

check: $(if $(GAUDI_HOST),hpu_environment,$(INSTALLED))
	$(if $(GAUDI_HOST),$(HPU_PYTHON) -m gaudi_models,$(BIN)/gaudi-models) check --model $(MODEL) $(ARGS)

install: $(INSTALLED)

# A run's first step, so that an environment that fails to build leaves no green report. It needs no package.
UNFINISHED := $(PYTHON) -m gaudi_models.report.folder
unfinished:
	@$(UNFINISHED) --report-dir="$${GAUDI_MODELS_REPORTS:-reports}" $(ARGS)

# torch goes first: DeepSpeed's build looks for it.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c constraints.txt torch
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@

test: unfinished $(INSTALLED)
	$(PYTEST) -n $(WORKERS) $(ARGS)

test_nightly: unfinished $(INSTALLED)
	$(PYTEST) -n $(WORKERS) --nightly $(ARGS)

test_perf: unfinished $(INSTALLED)
	$(PYTEST) --gate throughput $(ARGS)

test_segmentation: unfinished $(INSTALLED)
	$(PYTEST) tests/test_image_segmentation.py $(ARGS)

test_faults: $(INSTALLED)
	$(BIN)/python -m tests.detection.record $(ARGS)

test_mutants: $(INSTALLED)
	$(BIN)/python -m tests.detection.mutants $(ARGS)

test_peers: unfinished $(INSTALLED) optimum_habana_environment
	OPTIMUM_HABANA_PYTHON=$(OPTIMUM_VENV)/bin/python $(PYTEST) tests/peers --ignore tests/peers/test_vllm.py $(ARGS)

test_vllm: unfinished $(INSTALLED) vllm_environment
	VLLM_PYTHON=$(abspath $(VLLM_VENV))/bin/python $(PYTEST) tests/peers/test_vllm.py $(ARGS)

vllm_environment: $(VLLM_VENV)/.installed

$(VLLM_VENV)/.installed: scripts/vllm_environment.py
	$(PYTHON) scripts/vllm_environment.py $(VLLM_VENV)
	touch $@

optimum_habana_environment: $(OPTIMUM_VENV)/.installed

$(OPTIMUM_VENV)/.installed: pyproject.toml constraints-optimum-habana.txt scripts/hpu_environment.py
ifdef GAUDI_HOST
	$(PYTHON) scripts/hpu_environment.py $(OPTIMUM_VENV) constraints-optimum-habana.txt optimum-habana
else
	$(PYTHON) -m venv $(OPTIMUM_VENV)
	$(OPTIMUM_VENV)/bin/pip install -c constraints-optimum-habana.txt torch
	$(OPTIMUM_VENV)/bin/pip install -c constraints-optimum-habana.txt -e '.[all]' optimum-habana
endif
	touch $@

# Through python -m: a package that the container already has puts no program in our environment.
HPU_PYTHON := $(if $(filter hpu,$(DEVICE)),$(HPU_VENV),$(VENV))/bin/python
comma := ,
FULL := $(filter full,$(TIER))
report_as = --report-dir=$(REPORTS)/$(DEVICE)-$(1) --junitxml=$(REPORTS)/$(DEVICE)-$(1).xml
# With fewer cards the nightly fails. Unstated, it is those that are named as visible, or else a whole host's.
CARDS ?= $(if $(HABANA_VISIBLE_MODULES),$(words $(subst $(comma), ,$(HABANA_VISIBLE_MODULES))),8)

# tests/ is named for any contract tests and gates that were added there.
test_hpu: hpu_unfinished
	@$(MAKE) --no-print-directory hpu_environment NEEDED_CARDS=$(CARDS)
	$(HPU_PYTHON) -m gaudi_models nightly tests --device $(DEVICE) --cards $(CARDS) --reports=$(REPORTS) \
		$(if $(FULL),--full) $(if $(filter-out file,$(origin WORKERS)),--workers $(WORKERS)) $(ARGS)

hpu_unfinished:
	@$(foreach stage,contract accuracy throughput,$(UNFINISHED) $(call report_as,$(stage)) $(ARGS);)

hpu_thresholds:
	@$(UNFINISHED) --report-dir=$(REPORTS)/$(DEVICE)-thresholds $(ARGS)
	@$(MAKE) --no-print-directory hpu_environment NEEDED_CARDS=$(CARDS)
	$(HPU_PYTHON) -m pytest --device $(DEVICE) --cards $(CARDS) --tier small$(if $(FULL),$(comma)full) --gate throughput \
		--update-baselines --report-dir=$(REPORTS)/$(DEVICE)-thresholds $(ARGS)

ifeq ($(DEVICE),hpu)
hpu_environment:
	@$(PYTHON) -m gaudi_models.devices $(if $(NEEDED_CARDS),--cards $(NEEDED_CARDS))
	@$(MAKE) --no-print-directory $(HPU_VENV)/.installed
else ifeq ($(DEVICE),hpu-emulated)
hpu_environment: $(INSTALLED)
else
hpu_environment:
	$(error DEVICE must be hpu or hpu-emulated)
endif

$(HPU_VENV)/.installed: pyproject.toml constraints.txt scripts/hpu_environment.py
	$(PYTHON) scripts/hpu_environment.py $(HPU_VENV) constraints.txt
	touch $@

# The first environment stands in for Intel's image, and the second is built on it as on a Gaudi host.
$(STACK_VENV)/.installed: pyproject.toml constraints-gaudi-$(STACK).txt $(STACK_PINS) scripts/hpu_environment.py
	$(STACK_PYTHON) -m venv $(STACK_VENV)-image
	$(STACK_VENV)-image/bin/pip install -c constraints-gaudi-$(STACK).txt torch numpy
	$(STACK_VENV)-image/bin/python scripts/hpu_environment.py $(STACK_VENV) $(STACK_PINS)
	touch $@

test_gaudi_stack: unfinished $(STACK_VENV)/.installed
	$(STACK_VENV)/bin/pytest -n $(WORKERS) --device cpu --tier tiny $(ARGS)
	$(STACK_VENV)/bin/pytest -n $(WORKERS) --device cpu --gate contract,outputs,training,segmentation -k emulated $(ARGS)
	$(STACK_VENV)/bin/pytest -n $(WORKERS) --device cpu tests/triage/test_locate.py tests/api tests/models/test_searches.py \
		tests/models/test_adapters.py $(ARGS)

baselines: $(INSTALLED)
	$(if $(TIER),,$(error name a tier, as in: make baselines TIER=full))
	$(BIN)/gaudi-models baselines record --tier $(TIER) $(if $(ONLY),--only $(ONLY))

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.speed --model $(MODEL) $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

style: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/mypy
	$(BIN)/lint-imports
