PYTHON ?= python3
BIN := .venv/bin
# Few of the installed modules are ever imported, so Python compiles them as it meets them.
INSTALL := $(BIN)/pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-all lint pytest

setup: .venv/installed

.venv/installed: requirements.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) "pip>=26"  # it resolves much faster than the one that venv brings
	$(INSTALL) -r requirements.txt
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(INSTALL) -r requirements-dev.txt
	touch $@

demo: setup
	$(BIN)/python train.py configs/tiny_lckv.yaml
	$(BIN)/python generate.py --ckpt out/tiny_lckv --prompt "def " --temperature 0.8 --top-k 20
	$(BIN)/python -m examples.same_text

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal $(PYTEST_FLAGS)

test:
	$(MAKE) --no-print-directory -j 2 lint pytest PYTEST_FLAGS=--quick

test-all:
	$(MAKE) --no-print-directory -j 2 lint pytest
