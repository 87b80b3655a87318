# Each target works alone on a fresh clone, and creates .venv as needed.
PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0
KERNELS := $(wildcard manopt/_kernels/*.h manopt/_kernels/*.cpp)

.PHONY: demo notebook docs test test-slow test-gpu lint benchmark

demo: .venv/has-examples
	$(BIN)/python examples/pca.py
	$(BIN)/python examples/procrustes.py
	$(BIN)/python examples/eigenvector.py

notebook: .venv/has-notebooks
	$(BIN)/jupyter lab examples/notebooks

docs: .venv/has-docs
	$(BIN)/mkdocs build --strict

test: .venv/has-dev
	$(BIN)/python -m pytest -q -n 2 -m "not slow"

test-slow: .venv/has-dev
	$(BIN)/python -m pytest -q -n 2 -m slow

# With the torch that is installed, since .venv may hold a build without CUDA.
test-gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'this needs a CUDA device'"
	$(PYTHON) -m pytest -q -k cuda

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy manopt

benchmark: .venv/has-dev
	$(BIN)/python -m benchmarks

# torch goes first and pinned, or the package's range would fetch the newest build.
.venv/has-%: pyproject.toml setup.py $(KERNELS)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q $(TORCH)
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
