PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-engines test-gpu gpu lint docs bench

demo: $(VENV)/.demo
	$(BIN)/python examples/penguins.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 -m "not slow and not engines"

# scikit-learn's checks with the default training budget, the examples, and the manual's code.
test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 -m slow

# Spark and Dask, on loopback. This needs Java 17 or later.
test-engines: $(VENV)/.engines
	$(BIN)/python -m pytest -n 0 -m engines

test-gpu: $(VENV)/.dev
	$(BIN)/python -m pytest -m gpu

# The tests that need a GPU, and then the benchmarks on it.
gpu: test-gpu $(VENV)/.bench
	$(BIN)/python benchmarks/speed.py --device cuda
	$(BIN)/python benchmarks/search.py --device cuda --jobs 1

lint: $(VENV)/.engines
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/sphinx-build --fail-on-warning --quiet docs build/docs

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/search.py
	$(BIN)/python benchmarks/predict.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/effort.py
	$(BIN)/python benchmarks/growth.py

# The pin holds for this environment alone. It comes first so that nothing else picks a torch.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -c "import torch" 2>/dev/null || $(BIN)/python -m pip install torch==2.13.0
	touch $@

$(VENV)/.demo $(VENV)/.dev $(VENV)/.docs $(VENV)/.engines $(VENV)/.bench: $(VENV)/.%: $(VENV)/.torch pyproject.toml
	$(BIN)/python -m pip install -e ".[$*]"
	touch $@
