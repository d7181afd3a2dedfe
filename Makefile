# `make serve`, `make check`, `make test`, `make gpu-path` and `make gpu-check`. Each installs what it needs.

MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
PORT ?= 8000
ARGS ?=
# For gpu-check: any Python with torch, triton, numpy, numba and pytest. By default, this project's.
PYTHON ?= $(shell python3 -c 'import numba, pytest, torch, triton; print("python3")' 2>/dev/null || echo $(BIN)/python)

BIN := .venv/bin
UV := $(or $(shell command -v uv),.tools/bin/uv)

# Container images often set this. Every rank of every test would then compile the modules that it imports.
unexport PYTHONDONTWRITEBYTECODE

# The older of the two supported releases of vLLM. constraints.txt has the newer.
PREVIOUS_VLLM := 0.35.0
PREVIOUS_TESTS := tests/plugin \
	"tests/served/test_default_route.py::test_both_routes_give_transformers_answers_with_replicas[dp]" \
	tests/served/test_stopped_worker.py

.PHONY: serve check test-quick test test-previous mypy-previous pytest-previous soak lint gpu-path gpu-check install

serve: .venv/.installed
	VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo $(BIN)/vllm serve $(MODEL) -tp 2 \
		--enable-expert-parallel --moe-balancer ultraep --host 127.0.0.1 --port $(PORT) $(ARGS)

# The fast loop: lint, types, and the tests that start no other process.
check: .venv/.installed-dev
	$(MAKE) --no-print-directory --jobs 2 --output-sync lint test-quick

test-quick: .venv/.installed-dev
	$(BIN)/pytest -q --quick -n 2 --dist worksteal $(ARGS)

# One worker more than two cores need, because many tests wait. tests/conftest.py groups and orders the tests.
# With more processes than cores, a thread of OpenMP or OpenBLAS that spins while it waits would hold up another test.
test: .venv/.installed-dev
	-.ci/install-tools
	$(BIN)/python -m testbed.warm_up
	OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 3 --dist loadgroup --no-loadscope-reorder $(ARGS)

test-previous: .venv-previous/.installed
	$(MAKE) --no-print-directory --jobs 2 --output-sync mypy-previous pytest-previous

mypy-previous:
	.venv-previous/bin/mypy --cache-dir .venv-previous/mypy_cache

pytest-previous:
	.venv-previous/bin/pytest $(or $(ARGS),$(PREVIOUS_TESTS))

# The GPU's code path without a GPU: compiled kernels, streams and graphs, vLLM's CUDA worker, and the real model.
gpu-path: .venv/.installed-dev
	$(BIN)/pytest --slow tests/kernels tests/core tests/distributed tests/balancer tests/cuda_platform tests/served/test_compiled.py $(ARGS)

soak: .venv/.installed-dev
	$(BIN)/pytest tests/served/test_soak.py --soak --timeout 3600 -s

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu-check:
	@test "$(PYTHON)" != $(BIN)/python || $(MAKE) .venv/.installed-dev
	PYTHONPATH=.:kernels $(PYTHON) -m benchmarks.gpu_check $(ARGS)

install: .venv/.installed

# Without bytecode, every process of a server would compile vLLM and torch anew.
.venv/.installed: pyproject.toml constraints.txt | $(UV)
	test -x $(BIN)/python || $(UV) venv --python '>=3.11,<3.14' .venv
	$(UV) pip install --python $(BIN)/python --compile-bytecode --constraints constraints.txt --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(UV) pip install --python $(BIN)/python --constraints constraints.txt --group dev
	touch $@

.venv-previous/.installed: pyproject.toml constraints.txt | $(UV)
	test -x .venv-previous/bin/python || $(UV) venv --python '>=3.11,<3.14' .venv-previous
	sed 's/^vllm==.*/vllm==$(PREVIOUS_VLLM)/' constraints.txt > .venv-previous/constraints.txt
	$(UV) pip install --python .venv-previous/bin/python --constraints .venv-previous/constraints.txt --editable . --group dev
	touch $@

.tools/bin/uv:
	python3 -m pip install --quiet --target .tools uv \
		|| curl -LsSf https://astral.sh/uv/install.sh | env UV_UNMANAGED_INSTALL=.tools/bin sh
