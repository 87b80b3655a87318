# Each target works alone on a fresh clone, and creates .venv as needed.
PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0
TRITON := 3.7.1
KERNELS := $(wildcard manopt/_kernels/*.h manopt/_kernels/*.cpp)
SANITIZED := $(patsubst %,build/sanitized/_bytes%.abi3.so,16 32 64)

.PHONY: demo notebook docs test test-slow test-kernels test-gpu triton lint benchmark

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

# The suites of steppers and optimizers on the plain path; then the kernels under the sanitizers.
STEPPING := steppers many_steps stepper_errors polar_retraction optimizers optimizer_workflows \
	guarantee layers hyperbolic pickles
test-kernels: .venv/has-dev $(SANITIZED)
	MANOPT_KERNELS=0 $(BIN)/python -m pytest -q -n 2 -m "not slow" $(STEPPING:%=tests/test_%.py)
	MANOPT_TEST_BUILDS=build/sanitized ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	$(BIN)/python -m pytest -q -n 2 -m "not slow" tests/test_kernels.py

# Each width of vector, in whatever instructions this processor has.
build/sanitized/_bytes%.abi3.so: $(KERNELS)
	mkdir -p $(@D)
	$(CXX) -std=c++17 -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -Wno-psabi \
	-march=native -DMANOPT_VECTOR_BYTES=$* -fPIC -shared -pthread manopt/_kernels/kernels.cpp -o $@ -ldl

# With the torch that is installed, since .venv may hold a build without CUDA. Most of the time is
# Python's, so the workers share the card well.
test-gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'this needs a CUDA device'"
	$(PYTHON) -m pytest -q -n 8 -k cuda -m "not slow"

# Compiles the steps for a GPU and reads the kernels, which needs no card.
triton: .venv/has-dev build/triton-$(TRITON)/installed
	PYTHONPATH=build/triton-$(TRITON) $(BIN)/python -m benchmarks.triton_kernels

# Outside .venv, so that the tests run as they do for a user who has no Triton.
build/triton-%/installed: | .venv/has-dev
	$(BIN)/python -m pip install -q --no-deps --upgrade --target $(@D) triton==$*
	touch $@

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy manopt
	clang-format --dry-run --Werror $(KERNELS)
	clang-tidy --quiet manopt/_kernels/kernels.cpp -- -std=c++17 -Wall -Wextra

benchmark: .venv/has-dev
	$(BIN)/python -m benchmarks

# torch goes first and pinned, or the package's range would fetch the newest build.
.venv/has-%: pyproject.toml setup.py $(KERNELS)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q $(TORCH)
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
