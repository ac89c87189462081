# Every target sets up what it needs, in .venv. For example: make run ARGS="--port 9000"
PYTHON ?= python3
CONFIG ?= config.example.yaml
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check

.PHONY: run test lint peers bench llama clean

run: .venv/embedded.installed
	$(BIN)/tokenweir serve $(CONFIG) $(ARGS)

test: .venv/dev.installed
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The real servers that some tests stand in front of. Without them, those tests are skipped.
peers: .tools/bin/llama-server

.tools/bin/llama-server:
	micromamba create --quiet --yes --prefix "$(CURDIR)/.tools" --channel conda-forge 'llama.cpp=*=cpu*'

bench: .venv/dev.installed
	$(BIN)/python bench/proxy.py
	$(BIN)/python bench/engine.py

clean:
	rm -rf .venv .tools dist

.venv/created:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("tokenweir needs Python 3.11 or later; name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	@touch $@

# Runs every time, to notice a new GPU or CMAKE_ARGS. It returns at once if there is none.
llama: .venv/created
	@$(BIN)/python scripts/install_llama.py

.venv/embedded.installed: pyproject.toml | llama
	@echo "Installing tokenweir and its libraries into .venv"
	@$(PIP) install --quiet --editable '.[embedded]'
	@touch $@

.venv/dev.installed: .venv/embedded.installed
	@echo "Installing the test and lint tools into .venv"
	@$(PIP) install --quiet --editable '.[embedded,dev]'
	@touch $@
