PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
READY := $(VENV)/.installed
LAB_SETTINGS := $(VENV)/share/jupyter/lab/settings

ifneq ($(wildcard ../shared/assets),)
export D2PY_ASSETS ?= $(abspath ../shared/assets)
endif
export STRICT
export PATH := $(BIN):$(PATH)

.PHONY: book page new lab test test-site test-install lint format types bench clean help

book: $(READY) ## Execute every page and build the site
	@"$(BIN)/python" -m tools build

page: $(READY) ## Execute and render one page: make page PAGE=ops/hardswish
	@"$(BIN)/python" -m tools page $(PAGE)

new: $(READY) ## Start a page from the template: make new PAGE=ops/gelu
	@"$(BIN)/python" -m tools new $(PAGE)

lab: $(READY) ## Open the pages as notebooks
	@mkdir -p "$(LAB_SETTINGS)"
	@cp tools/lab-settings.json "$(LAB_SETTINGS)/overrides.json"
	"$(BIN)/python" -m jupyterlab --ServerApp.contents_manager_class=tools.lab.Pages \
		--LabApp.default_url=/lab/tree/doc/index.md $(ARGS)

test: $(READY) ## Test the package
	"$(BIN)/python" -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

test-site: book ## Test the built site in Chromium, and its notebooks outside the checkout
	"$(BIN)/python" -m pytest -m site tests/site $(ARGS)

test-install: $(READY) ## Test the run-only install in a new environment
	"$(BIN)/python" -m pytest -m install tests/runtime $(ARGS)

lint: $(READY) ## Check the style of the code and of the pages' cells
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/python" -m tools lint

format: $(READY) ## Mend what `make lint` can mend; with PAGE=..., on that page alone
	$(if $(PAGE),,"$(BIN)/ruff" check --fix-only && "$(BIN)/ruff" format)
	"$(BIN)/python" -m tools format $(PAGE)

types: $(READY) ## Check the type annotations
	"$(BIN)/mypy"

bench: $(READY) ## Time the engines against each other: make bench ARGS=--help
	"$(BIN)/python" -m benchmarks $(ARGS)

clean: ## Delete the site, the executed pages and the scratch files
	rm -rf _build _scratch

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 12

$(READY): requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info[:2] <= (3, 14) or sys.exit("The pinned packages have wheels for Python 3.11 to 3.14, not %d.%d. Name one of those: make PYTHON=python3.12" % sys.version_info[:2])'
	test -x "$(BIN)/pip" || $(PYTHON) -m venv "$(VENV)"
	"$(BIN)/pip" install -r requirements.txt -e ".[book,bench,dev]"
	touch $@
