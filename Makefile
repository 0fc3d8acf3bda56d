# docs/internals.md says what each target needs.

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --editable

# Each stamp says that an extra is installed in .venv. `dev` includes `demo`.
READY := .venv/ready
DEMO_READY := $(or $(wildcard $(READY)),.venv/ready-for-demo)

# Most tests wait on other processes, so more workers than cores pay.
PARALLEL := --numprocesses 4 --dist worksteal

# Modules are compiled as they are first used, which is far fewer than all of torch's.
unexport PYTHONDONTWRITEBYTECODE

.NOTPARALLEL:
.PHONY: demo test test-trainers test-slow test-ram test-soak test-systemd test-slurm bench lint

demo: $(DEMO_READY)
	$(BIN)/guard exec --python $(BIN)/python --max-ram 4G examples/train.py --out {output_dir}
	$(BIN)/guard show
	$(BIN)/guard verify

# Every test without a marker. The next four targets run one marker each; see pyproject.toml.
test: $(READY)
	$(BIN)/pytest $(PARALLEL)

# These are bound by the CPU.
test-trainers: $(READY)
	$(BIN)/pytest -m trainers --numprocesses 2 --dist worksteal

test-slow: $(READY)
	$(BIN)/pytest -m slow $(PARALLEL) --timeout 600

test-ram: $(READY)
	$(BIN)/pytest -m system_ram

test-soak: $(READY)
	$(BIN)/pytest -m soak $(PARALLEL)

# In a virtual machine, where compiling would be many times slower.
test-systemd: $(READY)
	$(BIN)/python -m compileall -q src tests/support
	VM_TIMEOUT=2400 tests/vm/systemd-vm . tests/vm/suite.sh

# Starts a Slurm of its own, on loopback.
test-slurm: $(READY)
	$(BIN)/pytest --timeout 600 tests/slurm/real_*.py

bench: $(READY)
	$(BIN)/python benchmarks/supervisor.py
	$(BIN)/python benchmarks/daemon.py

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
