PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
WORKERS ?= 2
# Added to every pytest command, as in: make test ARGS="-k gemma"
ARGS ?=

.PHONY: check install test test_nightly test_perf baselines bench lint style

check: $(INSTALLED)
	$(BIN)/gaudi-models check --model $(MODEL)

install: $(INSTALLED)

# torch goes first: DeepSpeed's build looks for it.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c constraints.txt torch
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@

test: $(INSTALLED)
	$(BIN)/pytest -n $(WORKERS) $(ARGS)

test_nightly: $(INSTALLED)
	$(BIN)/pytest -n $(WORKERS) --nightly $(ARGS)

test_perf: $(INSTALLED)
	$(BIN)/pytest --gate throughput $(ARGS)

baselines: $(INSTALLED)
	$(if $(TIER),,$(error name a tier, as in: make baselines TIER=full))
	$(BIN)/gaudi-models baselines record --tier $(TIER) $(if $(ONLY),--only $(ONLY))

bench: $(INSTALLED)
	$(BIN)/python benchmarks/decode.py --model $(MODEL) $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy

style: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/mypy
