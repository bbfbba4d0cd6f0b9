PYTHON ?= python3
BIN = .venv/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: book test slow fuzz examples lint bench gpu arm

book: .venv/.package
	$(BIN)/retroprop book

test: .venv/.extras
	$(BIN)/pytest -q -n 2 -m "not examples and not slow"

slow: .venv/.extras
	$(BIN)/pytest -q -n 2 -m "slow and not examples"

fuzz: .venv/.extras
	@seed=$(or $(SEED),$$($(BIN)/python -c "import secrets; print(secrets.randbelow(10**9))")); \
	echo "To repeat this run: make fuzz SEED=$$seed"; \
	FUZZ_SEED=$$seed FUZZ_ROUNDS=20 $(BIN)/pytest -q -n 2 tests/training/test_differential.py tests/compiler/test_graphs.py \
		tests/training/test_differential_modules.py tests/compiler/test_views.py

examples: .venv/.extras
	$(BIN)/pytest -q -n 2 -m examples

lint: .venv/.extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.extras
	$(BIN)/python -m experiments.benchmarks $(ARGS)

gpu: .venv/.extras
	@$(BIN)/python -m tests.devices.report

arm:
	bash .ci/arm $(ARGS)

.venv/.package: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.extras: .venv/.package
	$(INSTALL) --editable ".[dev,cuda,cluster,benchmarks]"
	touch $@
