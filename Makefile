# Each target sets up what it needs, given Python 3.11 or newer. ARGS goes to the program it runs:
#   make demo ARGS=--json
#   make test ARGS="-k pagerduty" WORKERS=0

PYTHON ?= $(shell for name in python3 python3.11 python3.12 python3.13 python3.14 python; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& echo $$name && break; done)
VENV ?= .venv
WORKERS ?= 3

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
RUNTIME := $(VENV)/.runtime-installed
DEV := $(VENV)/.dev-installed

.PHONY: help demo test lint docs bench faults programs constraints
.NOTPARALLEL:

help:
	@sed -n 's/^\([a-z]*\):.*## /\1\t/p' Makefile | expand -t 14

demo: $(RUNTIME) ## Watch a simulated fleet
	@$(BIN)/gpuwarden demo $(ARGS)

test: programs ## Run the tests against real Kafka, Kubernetes and Prometheus
	$(BIN)/pytest --numprocesses=$(WORKERS) --dist=worksteal $(ARGS)

lint: $(DEV) ## Check style, types and layering
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/python -m tests.support.programs --run biome lint --error-on-warnings

docs: $(RUNTIME) ## Write the reference tables, JSON Schemas and the chart's values schema
	$(BIN)/python -m tools.docs

bench: programs ## Run the benchmarks
	$(BIN)/python -m bench $(ARGS)

faults: programs ## Run the long tests, which `make test` leaves out
	$(BIN)/pytest -m long --timeout=3600 $(ARGS)

programs: $(DEV) ## Install the servers and tools that the tests run
	$(BIN)/python -m tests.support.programs
	@# An installed copy has bytecode. Under PYTHONDONTWRITEBYTECODE, each start would compile it anew.
	@$(BIN)/python -m compileall -q schemas agent stream sinks cli

constraints: | $(BIN)/pip ## Pin the newest versions that pyproject.toml allows
	$(INSTALL) --upgrade --upgrade-strategy=eager --editable '.[dev]'
	{ head -n 1 constraints.txt && $(BIN)/pip freeze --exclude-editable; } > $(VENV)/pins
	mv $(VENV)/pins constraints.txt

# Set-up talks on standard error, so that `make demo ARGS=--json` can be piped.
$(BIN)/pip:
	$(if $(PYTHON),,$(error No Python 3.11 or newer is on PATH. Name one: make PYTHON=...))
	@$(PYTHON) -m venv $(VENV) >&2

$(RUNTIME): pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing gpuwarden into $(VENV)" >&2
	@$(INSTALL) -c constraints.txt --editable . >&2
	@touch $@

$(DEV): pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing gpuwarden and its development tools into $(VENV)" >&2
	@$(INSTALL) -c constraints.txt --editable '.[dev]' >&2
	@touch $@ $(RUNTIME)
