PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PYTEST := -m pytest -n auto --maxprocesses 4 --dist worksteal
TEST_TOOLS := hypothesis playwright pytest pytest-timeout pytest-xdist scikit-learn

.PHONY: demo test lint test-versions test-oldest test-newest

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -e .
	touch $@

demo: $(READY)
	$(BIN)/python examples/find_a_nan.py

test: $(READY)
	$(BIN)/python $(PYTEST)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The oldest and the newest supported versions. Each environment takes several GB.
test-versions: test-oldest test-newest

test-oldest test-newest: test-%: .venv-%/.ready
	.venv-$*/bin/python $(PYTEST)

.venv-oldest/.ready: VERSIONS := 3.10 'torch==2.6.*' 'lightning==2.5.0.*' 'pytorch-lightning==2.5.0.*'
.venv-newest/.ready: VERSIONS := 3.13 'torch==2.16.*'
.venv-oldest/.ready .venv-newest/.ready: | $(READY)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv venv --clear --python $(firstword $(VERSIONS)) $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) $(wordlist 2,9,$(VERSIONS)) $(TEST_TOOLS) -e .
	touch $@
