PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

# Modules are compiled as they are first used, which is far fewer than all of torch's.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-systemd test-slurm bench lint

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/guard exec --python $(BIN)/python --max-ram 4G examples/train.py --out {output_dir}
	$(BIN)/guard show
	$(BIN)/guard verify

# Most tests wait on other processes, so more workers than cores pay.
test: $(READY)
	$(BIN)/pytest --numprocesses 4 --dist worksteal

test-slow: $(READY)
	$(BIN)/pytest -m slow --timeout 0

# In a virtual machine; see docs/queue.md. Compiling there would be many times slower.
test-systemd: $(READY)
	$(BIN)/python -m compileall -q src tests/support
	VM_TIMEOUT=2400 tests/vm/systemd-vm . tests/vm/suite.sh

# Starts a Slurm of its own; see docs/clusters.md.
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
