# .venv has the Python that .python-version names. `make PYTHON=python3.13` asks for another.
BIN := .venv/bin
PIP ?= $(BIN)/pip

version_of = $(shell $(1) -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null)
# Unless asked, an environment that can run the project stays, with whatever was installed in it.
USABLE := $(filter 3.13 $(shell cat .python-version),$(call version_of,$(BIN)/python))
VERSION := $(if $(PYTHON),$(call version_of,$(PYTHON)),$(or $(USABLE),$(shell cat .python-version)))

.PHONY: demo digits digits-gpu test slow rehearse lint install

demo: install
	$(BIN)/python -m launch.train

digits: install
	$(BIN)/python -m benchmarks.digits

# For an H100. PEER_PYTHON names a Python that has torch and transformers.
digits-gpu: install
	$(PIP) install --quiet -c constraints.txt 'jax[cuda13]'
	$(BIN)/python -m benchmarks.digits --gpu

test: install
	$(BIN)/pytest -q -n 2 --dist loadfile

# These two need jax[cuda13], espeak-ng and three more environments, all of which .ci/run installs.
slow rehearse: export PEER_PYTHON ?= $(CURDIR)/.venv-peer/bin/python
slow rehearse: export BENCHMARK_PYTHON ?= $(CURDIR)/.venv-benchmark/bin/python
slow rehearse: export MOSAIC_PYTHON ?= $(CURDIR)/.venv-mosaic/bin/python

slow: install
	$(BIN)/pytest -q -n 2 --dist loadfile -m "slow and not rehearsal" --durations 15

rehearse: install
	$(BIN)/pytest -q -n 2 -m rehearsal --durations 15

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(PIP) install --quiet -c constraints.txt -e '.[dev]'
	touch $@

# An environment of another Python is made anew.
ifneq ($(call version_of,$(BIN)/python),$(VERSION))
.PHONY: .venv/pyvenv.cfg
endif
.venv/pyvenv.cfg:
	@test ! -d .venv || echo "Replacing .venv, which is not of Python $(VERSION). Install any extras, such as [cuda], again."
	python="$(or $(PYTHON),$$(tools/find_python.sh $(VERSION)))" && "$$python" -m venv --clear .venv
