PYTHON ?= python3
VENV ?= .venv
NEWER := $(VENV)/python3.12
NEWEST := $(VENV)/python3.14
BIN := $(VENV)/bin
INSTALL := -m pip install $(PIP_FLAGS)
PYTEST := $(BIN)/python -m pytest
# A file's tests share fits and imports, so they stay in one process. The smallest files come last.
BY_FILE := -n 2 --dist=loadfile --no-loadscope-reorder

.PHONY: demo test test-simulated simulate-cuda simulate-mps test-slow test-engines test-newer-python
.PHONY: gpu lint docs bench environments

demo: $(VENV)/.demo
	$(BIN)/python examples/penguins.py

test: $(VENV)/.dev
	$(PYTEST) $(BY_FILE) -m "not slow and not engines"

# The tests of devices, on both kinds of simulated GPU.
test-simulated: $(VENV)/.dev
	$(MAKE) --jobs=2 --output-sync simulate-cuda simulate-mps

simulate-cuda simulate-mps: simulate-%: $(VENV)/.dev
	$(PYTEST) -m "gpu and not slow" --simulate=$*

# scikit-learn's checks with the default training budget, the examples, and the manual's code.
test-slow: $(VENV)/.dev
	$(PYTEST) -n 2 --maxschedchunk=1 -m slow

# Spark and Dask, on loopback. This needs Java 17 or later.
test-engines: $(VENV)/.engines
	$(PYTEST) tests/engines

# What depends most on Python's version, on newer ones. PyPI has only CUDA builds of torch for
# them, which take gigabytes, so this needs micromamba.
test-newer-python: $(NEWER)/.dev $(NEWEST)/.dev
	$(NEWER)/bin/python -m pytest $(BY_FILE) -m "not slow" tests/hooks tests/replay tests/search \
		tests/storage tests/golden
	$(NEWEST)/bin/python -m pytest tests/model/test_annotations.py tests/model/test_copies.py \
		tests/hooks/test_own_state.py tests/hooks/test_same_fit.py

# The tests and benchmarks on a real GPU, with whatever PYTHON has. This installs nothing.
gpu:
	$(PYTHON) benchmarks/gpu.py

lint: $(VENV)/.engines
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/sphinx-build --fail-on-warning --quiet docs build/docs

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/limit.py
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/loaders.py
	$(BIN)/python benchmarks/search.py
	$(BIN)/python benchmarks/predict.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/quality.py
	$(BIN)/python benchmarks/later.py
	$(BIN)/python benchmarks/text.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/intervals.py
	$(BIN)/python benchmarks/money.py
	$(BIN)/python benchmarks/constraints.py
	$(BIN)/python benchmarks/reasons.py

# All that `.ci/run` needs. With --jobs, micromamba downloads while pip installs.
environments: $(VENV)/.all $(NEWEST)/.torch

$(VENV)/.all: $(VENV)/.torch pyproject.toml
	$(BIN)/python $(INSTALL) -e ".[docs,engines]"
	touch $@ $(addprefix $(VENV)/.,demo dev docs engines)

$(NEWER)/.torch: | $(VENV)/.torch
	micromamba create --yes --quiet --prefix $(abspath $(NEWER)) --channel conda-forge \
		python=3.12 pip "pytorch=2.13.0=cpu*"
	touch $@

$(NEWER)/.dev: $(NEWER)/.torch pyproject.toml
	$(NEWER)/bin/python $(INSTALL) ".[optuna,parquet,tensorboard]" pytest pytest-xdist
	touch $@

# conda-forge's newest torch for this Python is older than skestim asks for, and does for these tests.
$(NEWEST)/.torch: | $(NEWER)/.torch
	micromamba create --yes --quiet --prefix $(abspath $(NEWEST)) --channel conda-forge \
		python=3.14 pip "pytorch=2.10.0=cpu*"
	touch $@

$(NEWEST)/.dev: $(NEWEST)/.torch pyproject.toml
	$(NEWEST)/bin/python $(INSTALL) cloudpickle narwhals pandas safetensors scikit-learn tqdm \
		pytest pytest-xdist
	touch $@

# The pin holds for this environment alone. It comes first so that nothing else picks a torch.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -c "import torch" 2>/dev/null || $(BIN)/python $(INSTALL) torch==2.13.0
	touch $@

$(VENV)/.demo $(VENV)/.dev $(VENV)/.docs $(VENV)/.engines $(VENV)/.bench: $(VENV)/.%: $(VENV)/.torch pyproject.toml
	$(BIN)/python $(INSTALL) -e ".[$*]"
	touch $@
