# docs/internals.md says what each target needs.

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --editable

# Each stamp says that an extra is installed in .venv. `dev` includes `demo`.
READY := .venv/ready
DEMO_READY := $(or $(wildcard $(READY)),.venv/ready-for-demo)
ULTRALYTICS := .venv/ultralytics/ready

CONDA ?= $(firstword $(shell command -v micromamba || command -v mamba || command -v conda))
CONDA_ENV := $(CURDIR)/.venv-conda

# Most tests wait on other processes, so more workers than cores pay.
PARALLEL := --numprocesses 4 --dist worksteal

# Modules are compiled as they are first used, which is far fewer than all of torch's.
unexport PYTHONDONTWRITEBYTECODE

.NOTPARALLEL:
.PHONY: demo test test-trainers test-slow test-browser test-ram test-conda test-soak test-gpu test-systemd test-slurm bench lint

demo: $(DEMO_READY)
	. $(BIN)/activate && examples/demo.sh

# Every test without a marker. pyproject.toml says which target runs each marker.
test: $(READY)
	$(BIN)/pytest $(PARALLEL)

# These are bound by the CPU.
test-trainers: $(READY) $(ULTRALYTICS)
	$(BIN)/pytest -m 'trainers and not soak' --numprocesses 2 --dist worksteal

test-slow: $(READY)
	$(BIN)/pytest -m 'slow and not soak' $(PARALLEL) --timeout 600

test-browser: $(READY)
	$(BIN)/pytest -m browser --numprocesses 2 --dist worksteal

test-ram: $(READY)
	$(BIN)/pytest -m system_ram

# conda-forge's Python is built against an old glibc, and lacks calls such as os.memfd_create.
test-conda: $(CONDA_ENV)/ready
	$(CONDA_ENV)/bin/pytest $(PARALLEL) tests/supervisor/test_hooks.py \
		tests/process/test_tree.py tests/process/test_shutdown.py tests/remotes/test_transfer.py

test-soak: $(READY) $(ULTRALYTICS)
	$(BIN)/pytest -m soak $(PARALLEL)

test-gpu: $(READY)
	$(BIN)/pytest -m gpu $(PARALLEL) --timeout 600

# In a virtual machine, where compiling would be many times slower.
test-systemd: $(READY)
	$(BIN)/python -m compileall -q src tests/support
	VM_TIMEOUT=2400 tests/vm/systemd-vm . tests/vm/suite.sh

# Starts a Slurm of its own, on loopback.
test-slurm: $(READY)
	$(BIN)/pytest --timeout 600 tests/slurm/real_*.py

bench: $(READY)
	$(BIN)/python benchmarks/supervisor.py
	$(BIN)/python benchmarks/agent.py
	$(BIN)/python benchmarks/heat.py
	$(BIN)/python benchmarks/records.py
	$(BIN)/python benchmarks/store.py .venv/bench --series B --rounds 3 \
		--tools guard guard-1core guard-inplace zipnn
	$(BIN)/python benchmarks/daemon.py
	$(BIN)/python benchmarks/serve.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/ready-for-demo: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[demo]'
	touch $@

$(READY): pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[dev]'
	touch $@

# Apart and without its dependencies, which would replace torch by a CUDA build of several GB.
# Other libraries would also try to load this torchvision, which does not fit a CPU build.
$(ULTRALYTICS): | $(READY)
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(@D) \
		ultralytics ultralytics-thop torchvision==0.28.0 opencv-python-headless polars polars-runtime-32
	touch $@

$(CONDA_ENV)/bin/pip:
	$(or $(CONDA),$(error test-conda needs micromamba, mamba or conda)) create --quiet --yes \
		--prefix $(CONDA_ENV) --override-channels --channel conda-forge python=3.11 pip

$(CONDA_ENV)/ready: pyproject.toml | $(CONDA_ENV)/bin/pip
	$(CONDA_ENV)/bin/pip install --quiet --no-compile --editable . \
		hypothesis pytest pytest-timeout pytest-xdist
	touch $@
