PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PYTEST := -m pytest -n auto --maxprocesses 4 --dist worksteal
TEST_TOOLS := hypothesis matplotlib playwright pytest pytest-timeout pytest-xdist scikit-learn

.PHONY: demo test lint bench hardware screenshot test-wheel test-git test-real test-versions test-oldest test-newest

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

test-wheel:
	rm -rf dist
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir dist .
	tests/check_install.sh $(PYTHON) dist/*.whl

test-git:
	tests/check_install.sh $(PYTHON) git+file://$(CURDIR)

# The last two fail on a false alarm or a missed target, which must not stop the others.
bench: $(READY)
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/overhead.py mlp transformer --monitors rollback noise
	$(BIN)/python benchmarks/loop_overhead.py
	$(BIN)/python benchmarks/loop_cases.py
	$(BIN)/python benchmarks/long_run.py
	$(BIN)/python benchmarks/diagnosis.py
	$(BIN)/python benchmarks/peak_memory.py
	$(BIN)/python benchmarks/spikes.py
	$(BIN)/python benchmarks/scorecard.py
	$(BIN)/python benchmarks/update_cost.py
	$(BIN)/python benchmarks/clipping.py
	$(BIN)/python benchmarks/clipping_steps.py
	$(BIN)/python benchmarks/memory.py own_memory dirtied plain large objects
	$(BIN)/python benchmarks/board.py
	$(BIN)/python benchmarks/generated_programs.py
	$(BIN)/python benchmarks/gradient_cost.py

# With the machine's own torch, which is the one that knows its accelerator.
hardware:
	$(PYTHON) benchmarks/hardware.py

screenshot: $(READY)
	$(BIN)/python -m tests.board.screenshot

# Pretrained models and other libraries' code. The environment takes about 6 GB.
test-real: .venv-real/.ready
	.venv-real/bin/python -m pytest -m real_models tests/real tests/checks/gradient/test_pretrained.py

.venv-real/.ready: pyproject.toml requirements-real.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -r requirements-real.txt -e .
	touch $@

# Every lower bound of pyproject.toml, and the newest versions. Each environment takes several GB.
test-versions: test-oldest test-newest

test-oldest test-newest: test-%: .venv-%/.ready
	.venv-$*/bin/python $(PYTEST)

.venv-oldest/.ready: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --clear --python 3.10 $(@D)
	$(BIN)/uv pip compile --quiet --python $(@D) --resolution lowest-direct --no-deps pyproject.toml -o $(@D)/bounds.txt
	$(BIN)/uv pip install --quiet --python $(@D) -r $(@D)/bounds.txt pytorch-lightning==2.5.0 $(TEST_TOOLS) -e .
	touch $@

.venv-newest/.ready: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --clear --python 3.13 $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) 'torch==2.16.*' $(TEST_TOOLS) -e .
	touch $@

$(BIN)/uv: | $(READY)
	$(BIN)/python -m pip install --quiet uv
