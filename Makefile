# `make demo` and `make test` do their own set-up. VENV=path uses another environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
QUESTION ?= What is the capital of France?
SWIFTSHADER ?= /usr/lib/chromium/vk_swiftshader_icd.json
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-slow lint format conformance install install-dev adapter clean

demo: adapter
	$(BIN)/rushlight generate $(MODEL) "$(QUESTION)" --max-tokens 48 --temperature 0

test: install-dev adapter
	$(PYTEST) $(ARGS)

test-slow: install-dev adapter
	$(PYTEST) -m "slow and not heavy" $(ARGS)

lint: install-dev node_modules
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	npm run --silent lint

format: install-dev
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

conformance: install-dev
	VK_ICD_FILENAMES=$(SWIFTSHADER) $(BIN)/python -m rushlight.testing.conformance --adapter swiftshader $(ARGS)

install: $(VENV)/.installed
install-dev: $(VENV)/.installed-dev

adapter: install
	@sh scripts/ensure-adapter.sh $(BIN)/rushlight

clean:
	rm -rf .cache .mypy_cache .ruff_cache .pytest_cache .import_linter_cache dist

node_modules: package-lock.json
	npm ci --silent --ignore-scripts
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

# torch goes first and alone, so that the resolver does not fetch a newer one for another package.
$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check torch==2.13.0
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[dev]"
	@touch $@ $(VENV)/.installed
