PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv
PEERS := .venv-peers
NEWEST := .venv-newest
# The newest Python for which OSQP and ONNX Runtime have wheels.
NEWEST_PYTHON := 3.14

# Modules are compiled on first use, not all at install, so their bytecode must be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup test test-all lint docs wheel lowest newest bench bench-identification pins

setup: .venv/installed

$(UV):
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv

# Every extra that runs without a GPU.
.venv/installed: pyproject.toml constraints.txt | $(UV)
	$(UV) pip install --quiet --python .venv --constraint constraints.txt --editable '.[dev,bullet,cluster,minari,mujoco,onnx]'
	touch $@

test: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal --quiet -m "not slow"

# In two passes, because tests/conftest.py compiles the quick tests' programs in a cheaper way.
test-all: test
	$(BIN)/pytest --numprocesses 2 --dist worksteal --quiet -m slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# The README, followed from a wheel that pip installs as it would for a user.
wheel:
	$(PYTHON) tests/check_wheel.py

# The same, with the lowest version that is declared of each dependency.
lowest: | $(UV)
	$(PYTHON) tests/check_wheel.py --lowest $(UV)

# The Python comes from conda-forge if micromamba is there. Otherwise uv finds or fetches one.
$(NEWEST)/$(NEWEST_PYTHON): | $(UV)
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge python=$(NEWEST_PYTHON); \
	else \
		$(UV) venv --quiet --python $(NEWEST_PYTHON) $@; \
	fi

# Exports and the compilation cache rest on JAX's internals, so they are tested on the newest of
# everything, with no pins. The tests of FMI's rules and of replacing files do not rest on them.
newest: $(NEWEST)/$(NEWEST_PYTHON)
	$(UV) pip install --quiet --python $</bin/python --upgrade --editable '.[onnx]' beartype fmpy hypothesis pytest
	$</bin/python -m pytest --quiet -m "not slow" -p no:cacheprovider --override-ini addopts= \
		tests/export tests/core/test_compilations.py -W error::DeprecationWarning -W error::FutureWarning \
		-k 'each_kind_of_plant or not (test_fmu.py or test_replacing.py)'

$(PEERS)/installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --requirement $<
	$(PEERS)/bin/pip install --quiet --no-deps mbrl==0.2.0  # its own pins predate Python 3.11
	$(PEERS)/bin/pip install --quiet --constraint constraints.txt --editable . tclab
	touch $@

bench: setup $(PEERS)/installed
	$(BIN)/python benchmarks/speed.py --peers $(PEERS)/bin/python

$(PEERS)-sysid/installed: benchmarks/peers/sysid.txt
	$(PYTHON) -m venv $(PEERS)-sysid
	$(PEERS)-sysid/bin/pip install --quiet --requirement $<
	touch $@

# jax-sysid pins an old JAX, so it has an environment of its own.
bench-identification: setup $(PEERS)-sysid/installed
	$(BIN)/python benchmarks/corpus.py --peers $(PEERS)-sysid/bin/python
	$(BIN)/python benchmarks/identification.py --peers $(PEERS)-sysid/bin/python

pins: | $(UV)
	$(UV) pip compile pyproject.toml --quiet --universal --python-version 3.11 \
		--extra dev --extra bullet --extra cluster --extra minari --extra mujoco --extra onnx \
		--no-header --no-annotate --output-file constraints.txt
