PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers

# Modules are compiled on first use, not all at install, so their bytecode must be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup test test-all lint docs wheel bench bench-identification pins

setup: .venv/installed

# Every extra that runs without a GPU.
.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev,bullet,cluster,minari,mujoco,onnx]'
	touch $@

test: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal --quiet -m "not slow"

test-all: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal --quiet

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

wheel:
	$(PYTHON) tests/check_wheel.py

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
	$(BIN)/python benchmarks/identification.py --peers $(PEERS)-sysid/bin/python

# Needs uv.
pins:
	uv pip compile pyproject.toml --quiet --universal --python-version 3.11 \
		--extra dev --extra bullet --extra cluster --extra minari --extra mujoco --extra onnx \
		--no-header --no-annotate --output-file constraints.txt
