# Modules are compiled on import, since most are never imported and some by dozens of processes.
unexport PYTHONDONTWRITEBYTECODE

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PYTEST := -m pytest -n auto --maxprocesses 4 --dist worksteal
TEST_TOOLS := hypothesis matplotlib playwright pytest pytest-timeout pytest-xdist requests \
	scikit-learn
COSTS := overhead short_fit rollback loop_overhead long_run diagnosis update_cost gradient_cost clipping \
	clipping_steps memory board peak_memory step_profile
ACCURACY := scorecard loop_cases spikes generated_programs

.PHONY: demo lint bench bench-rollback hardware screenshot causes
.PHONY: survey test test-wheel test-git test-real test-versions test-oldest test-newest

# An old pip takes twice as long.
$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet --no-compile -r requirements-dev.txt -e .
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

# One at a time, since they would disturb each other. A missed target must not stop the rest.
bench: $(READY)
	$(MAKE) --keep-going --jobs 1 $(addprefix bench-,$(COSTS) $(ACCURACY))

bench-rollback: $(READY)
	$(BIN)/python benchmarks/overhead.py mlp transformer --monitors rollback noise

bench-overhead: ARGUMENTS := mlp cnn transformer sparse_20k sparse_2m
bench-memory: ARGUMENTS := own_memory dirtied plain large objects

bench-%: $(READY)
	$(BIN)/python benchmarks/$*.py $(ARGUMENTS)

# With the machine's own torch, which is the one that knows its accelerator.
hardware:
	$(PYTHON) benchmarks/hardware.py

screenshot: $(READY)
	$(BIN)/python -m tests.board.screenshot

causes: $(READY)
	$(BIN)/python -m tests.causes_page

# Pretrained models and other libraries' code. The environment takes about 6 GB.
test-real: .venv-real/.ready
	.venv-real/bin/python -m pytest -m real_models tests/real tests/checks/gradient/test_pretrained.py

survey: .venv-real/.ready
	.venv-real/bin/python -m tests.real.survey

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
