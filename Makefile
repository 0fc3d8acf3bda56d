PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: demo test test-slow lint

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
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

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
