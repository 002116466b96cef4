PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint

setup: .venv/installed

.venv/installed: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements.txt
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@

demo: setup
	$(BIN)/python train.py configs/tiny_lckv.yaml
	$(BIN)/python generate.py --ckpt out/tiny_lckv --prompt "def " --temperature 0.8 --top-k 20
	$(BIN)/python -m examples.same_text

# mypy does not follow nanolook.py's alias, so it sees the checkout through a link of that name.
lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	link=$$(mktemp -d) && trap 'rm -r "$$link"' EXIT && ln -s "$(CURDIR)" "$$link/nanolook" && \
	cd "$$link" && nanolook/$(BIN)/mypy --config-file nanolook/pyproject.toml \
		--cache-dir "$(CURDIR)/.mypy_cache" -p nanolook

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2
