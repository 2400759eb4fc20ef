# Each target makes the environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
WORKERS ?= auto
PARALLEL = -q -n $(WORKERS) --maxprocesses 8 --dist worksteal
PYTEST = $(BIN)/pytest $(PARALLEL)
XLA = torch==2.9.0 torch_xla==2.9.0
TORCHES ?= 2.9.0 2.16.0
TRITONS ?= 3.6.0 3.7.1 3.8.0 3.9.0
NATIVE = $(shell find opreg backends -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: declines demo docs test test-all test-emulated test-families test-graphs test-install test-models test-processors test-sweeps test-torches test-tritons test-vllm test-vllm-engine test-xla lint format

demo: $(VENV)/.installed
	$(BIN)/python examples/generate.py

# The manual as a site, in build/site. Any warning fails it.
docs: $(VENV)/.installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

# The quick sample; see tests/sampling.py.
# Triton either compiles or interprets in one process, so the interpreter gets a run of its own.
test: $(VENV)/.installed
	$(PYTEST) -m "not sweep and not interpreter and not xla"
	TRITON_INTERPRET=1 $(PYTEST) -m "not sweep and interpreter"

test-all: test test-sweeps
	$(PYTEST) tests/backends/cuda/emulated.py -k bfloat16

# The CUDA kernels' parity cells, on the CPU.
test-emulated: $(VENV)/.installed
	$(PYTEST) tests/backends/cuda/emulated.py

# transformers' models on opreg, under torch.compile and torch.export.
test-graphs: $(VENV)/.installed
	$(PYTEST) tests/engines/sweep_graphs.py

test-install: $(VENV)/.installed
	$(BIN)/pytest -q tests/install/resolution.py tests/install/wheels.py

test-models: $(VENV)/.installed
	HF_HUB_OFFLINE=1 PYTHONPATH=tests $(BIN)/python -m engines.sweep $(MODELS)

# cpp's attention, built for each of x86's instruction sets.
test-processors: $(VENV)/.installed
	$(PYTEST) tests/backends/cpp/sweep_processors.py

# What `test` leaves out.
test-sweeps: $(VENV)/.installed
	$(PYTEST) -m "sweep and not interpreter and not xla"
	TRITON_INTERPRET=1 $(PYTEST) -m "sweep and interpreter"

# What depends on torch's compiler and transforms, on the oldest and the newest torch.
test-torches: $(TORCHES:%=.venv-torch-%/.installed)
	set -e; for version in $(TORCHES); do \
		pytest=".venv-torch-$$version/bin/pytest $(PARALLEL)"; \
		$$pytest -m "not interpreter" tests/core tests/engines tests/layers tests/released tests/runtime; \
		$$pytest tests/engines/sweep_graphs.py; \
	done

# The A100 gets a run of its own: in a process that has compiled for an H100, Triton 3.6 gives it float8 instructions.
test-tritons: $(TRITONS:%=build/triton-%/.installed)
	set -e; for version in $(TRITONS); do \
		export PYTHONPATH=$(CURDIR)/build/triton-$$version; \
		$(PYTEST) tests/backends/triton -m "not interpreter" -k a100; \
		$(PYTEST) tests/backends/triton -m "not interpreter" -k "not a100"; \
		TRITON_INTERPRET=1 $(PYTEST) -m interpreter; \
	done

# from_config against every text model of transformers.
test-families: $(VENV)/.installed
	$(PYTEST) tests/layers/sweep_families.py

# The plug-in in vLLM's own models, on CPU tensors.
test-vllm: build/vllm/.installed
	PYTHONPATH=$(CURDIR)/build/vllm $(BIN)/pytest -q tests/engines/vllm_plugin/without_gpu*.py

# The plug-in in the whole engine, on a GPU.
test-vllm-engine: .venv-vllm/.installed
	.venv-vllm/bin/pytest -q tests/engines/vllm_plugin/with_gpu.py

test-xla: .venv-xla/.installed
	PJRT_DEVICE=CPU .venv-xla/bin/pytest -q -m xla tests/backends/test_xla.py tests/scenarios/test_4_paged_cache.py

# Rewrites what comes from the backends' claims: the parity cells that each declines, and docs/backends.md.
declines: $(VENV)/.installed
	$(BIN)/python tests/support_page.py
	$(BIN)/python tests/declines.py
	TRITON_INTERPRET=1 $(BIN)/python tests/declines.py

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

format: $(VENV)/.installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	@$(BIN)/clang-format -i $(NATIVE)

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@

# Triton 3.6's interpreter fails on NumPy 2.4.
build/triton-%/.installed: | $(VENV)/.installed
	$(BIN)/pip install -q --upgrade --no-deps --target $(@D) triton==$* $(if $(filter 3.6.%,$*),'numpy<2.4')
	touch $@

build/vllm/.installed: tests/engines/vllm_plugin/requirements.txt | $(VENV)/.installed
	$(BIN)/pip install -q --upgrade --no-deps --no-compile --target $(@D) -r $<
	touch $@

.venv-torch-%/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q torch==$* $(shell grep ^transformers constraints.txt) hypothesis pytest-xdist -e .
	touch $@

.venv-vllm/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/pip install -q pytest -e '.[vllm]'
	touch $@

.venv-xla/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-xla
	.venv-xla/bin/pip install -q $(XLA) pytest -e .
	touch $@
