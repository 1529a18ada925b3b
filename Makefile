PYTHON ?= python3
BIN := .venv/bin

.PHONY: test demo lint bench

test: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal

demo: .venv/.demo
	$(BIN)/shoal demo

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(MEASURES)

INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e '.[demo]'
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e '.[demo,dev,s3]'
	touch $@

.venv/.bench: .venv/.dev benchmarks/requirements.txt
	$(INSTALL) -r benchmarks/requirements.txt
	touch $@
