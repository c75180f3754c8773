PYTHON ?= python3
BIN := .venv/bin
# DeepSpeed must not try to compile its ops while it installs.
INSTALL := DS_BUILD_OPS=0 $(BIN)/python -m pip install --quiet

.PHONY: train test test-quick lint format bench

train: .venv/.runtime
	$(BIN)/python train.py $(ARGS)

test: .venv/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

test-quick: .venv/.dev
	$(BIN)/python -m pytest -m "not slow" $(ARGS)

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

bench: .venv/.bench
	$(BIN)/python -m benchmarks.run $(ARGS)

.venv/.runtime: requirements.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.runtime
	$(INSTALL) --editable ".[$*]"
	touch $@
