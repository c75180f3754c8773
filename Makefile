PYTHON ?= python3
BIN := .venv/bin
# DeepSpeed must not try to compile its ops while it installs.
INSTALL := DS_BUILD_OPS=0 $(BIN)/python -m pip install --quiet --requirement requirements.txt
OLDEST ?= .venv/oldest
# That environment is installed without bytecode, so Python must be free to write what it needs.
TEST_OLDEST := PYTHONDONTWRITEBYTECODE= OTHER_PYTHON=$(abspath $(BIN))/python $(OLDEST)/bin/python -m pytest
MULTI_RANK := tests/trainer/engines tests/trainer/loop tests/trainer/runs tests/general_util
GPU_TESTS := $(wildcard tests/trainer/engines/test_gpu*.py) tests/trainer/commands/test_recovery.py
# On a machine without network, the wheels in .whl/ stand in for the packages that it lacks.
WHEELS := $(wildcard .whl/*.whl)
SITE := $(CURDIR)/.whl/site

# Tests run side by side, where OpenMP's idle threads would spin on each other's cores.
test test-standin test-extended test-quick test-oldest test-versions: export OMP_WAIT_POLICY = PASSIVE

.PHONY: train test test-standin test-extended test-quick test-oldest test-versions test-gpu soak lint format docs bench

train: .venv/.runtime
	$(BIN)/python train.py $(ARGS)

# Tests start hundreds of processes, which would each compile the source if bytecode is switched off.
# A third worker fills the two cores while others wait for SLURM or a time limit.
test: .venv/.dev
	$(BIN)/python -m compileall -q anyrank data general_util models trainer
	$(BIN)/python -m pytest -n 3 --dist worksteal -m "not gpu and not extended" $(ARGS)
	$(if $(ARGS),,$(MAKE) test-standin)

# Beside a real GPU, this uses that.
test-standin: .venv/.dev
	$(BIN)/python -m tests.standin --if-needed $(BIN)/python -m pytest -n 2 --dist worksteal \
		-m "gpu and not extended" $(ARGS)

test-extended: .venv/.dev
	$(BIN)/python -m pytest -n 3 --dist worksteal -m "extended and not gpu" $(ARGS)
	$(BIN)/python -m tests.standin --if-needed $(BIN)/python -m pytest -m "extended and gpu" $(ARGS)

test-quick: .venv/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow and not extended" $(ARGS)

test-oldest: test-versions
	$(TEST_OLDEST) -n 2 -m "not slow" $(ARGS)
	$(TEST_OLDEST) -n 2 --dist worksteal -m slow $(MULTI_RANK) $(ARGS)

test-versions: .venv/.runtime $(OLDEST)/.installed
	$(TEST_OLDEST) -n 2 -m "not slow" tests/across_versions.py tests/general_util/test_compat.py tests/models \
		tests/trainer/loop/test_onednn.py tests/general_util/test_patches.py tests/data/test_rows.py \
		tests/data/text/test_tokenising.py

soak: .venv/.dev
	$(BIN)/python -m tests.soak $(ARGS)

# Uses the machine's own Python and torch, and installs nothing into them.
test-gpu: export PYTHONPATH := $(SITE)$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu: export PATH := $(SITE)/bin:$(PATH)
test-gpu:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no GPU.')"
	$(if $(WHEELS),$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target $(SITE) $(WHEELS))
	timeout 340 $(PYTHON) -m pytest -n 4 --dist worksteal -m gpu $(GPU_TESTS) $(ARGS)
	timeout 110 $(PYTHON) -m benchmarks.short

# mypy cannot follow the checkout's __path__, so it checks a tree of links laid out as installed.
lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf .mypy_cache/tree && mkdir -p .mypy_cache/tree/anyrank
	ln -s $(addprefix $(CURDIR)/,conf data general_util models trainer $(wildcard anyrank/*.py)) .mypy_cache/tree/anyrank
	ln -s $(CURDIR)/benchmarks $(CURDIR)/train.py .mypy_cache/tree
	cd .mypy_cache/tree && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir .. anyrank benchmarks train.py

format: .venv/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# A warning, such as for a broken link, is an error.
docs: .venv/.dev
	$(BIN)/python docs/generate_keys.py
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --doctree-dir build/doctrees docs build/site

bench: .venv/.bench
	$(BIN)/python -m benchmarks.run $(ARGS)

.venv/.runtime: requirements.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.runtime
	$(INSTALL) --editable ".[$*]"
	touch $@

# The S3 server of the tests.
.venv/seaweedfs/bin/weed:
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv/seaweedfs --channel conda-forge seaweedfs

$(OLDEST)/.installed: requirements-oldest.txt
	test -x $(OLDEST)/bin/python || $(PYTHON) -m venv $(OLDEST)
	DS_BUILD_OPS=0 $(OLDEST)/bin/python -m pip install --quiet --no-compile --requirement $<
	touch $@
