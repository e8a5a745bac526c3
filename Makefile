PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# As an install from a wheel does. Where Python may not cache bytecode, each start would compile it.
COMPILE := $(BIN)/python -m compileall -q src packages/carl-core/src

.PHONY: demo test test-slow lint format docs paper record bench

demo: $(VENV)/.train  ## Post-train a small model, and show held-out accuracy before and after
	$(BIN)/carl demo

# One thread a process: torch processes that compete for cores slow each other many times over.
test: $(VENV)/.dev  ## Tiny random models and one real one
	@$(COMPILE)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test-slow: $(VENV)/.dev $(VENV)/.slow  ## Larger real models, other trainers, Ray, a browser, and installs from wheels
	bash .ci/need bwrap bubblewrap
	bash .ci/need chromium chromium
	bash .ci/need fish fish
	bash .ci/need rsync rsync
	bash .ci/need ssh openssh-client
	bash .ci/need zsh zsh
	$(BIN)/pytest -m slow

lint: $(VENV)/.dev  ## ruff on all code, mypy (strict) on the source, import-linter, and that the references are fresh
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m scripts.references --check

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: $(VENV)/.dev  ## Write the references of commands, config and error codes, and what Tab offers
	$(BIN)/python scripts/completion_table.py
	$(BIN)/python -m scripts.references

PAPERS ?= ablation prefix_tree trap chains
paper: $(VENV)/.dev  ## The papers' figures and tables, from the results; ARGS=--measure first measures them again
	@set -e; for name in $(PAPERS); do $(BIN)/python -m paper.$$name $(ARGS); echo; done

record: $(VENV)/.dev  ## Record the demo for the README, on an idle machine
	$(BIN)/python scripts/record_demo.py

# These parts need neither TRL nor torch.
BENCH_NEEDS := $(if $(filter-out --only ledger queue startup,$(or $(ARGS),all)),.bench,.base)
bench: $(VENV)/$(BENCH_NEEDS)  ## Against TRL, and the cost of other parts, on an idle machine; ARGS="--help" lists the options
	@$(COMPILE)
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "CARL needs Python 3.11 or newer: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.train: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[train]'
	@touch $@

$(VENV)/.dev $(VENV)/.bench $(VENV)/.slow: $(VENV)/.%: $(VENV)/.train
	$(INSTALL) --editable '.[$*]'
	@touch $@
