PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test slow lint install

demo: install
	$(BIN)/python -m launch.train

test: install
	$(BIN)/pytest -q -n 2 --dist loadfile

# Needs jax[cuda13], espeak-ng and PEER_PYTHON; .ci/run provides them.
slow: install
	$(BIN)/pytest -q -n 2 --dist loadfile -m slow --durations 15

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@
