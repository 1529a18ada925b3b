PYTHON ?= python3
BIN := .venv/bin

# Jobs start many interpreters, and each would compile Shoal anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-clusters demo lint bench

test: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal tests/unit tests/jobs

test-clusters: .venv/.dev .tools/bin/weed
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(BIN)/pytest -q tests/clusters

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

.tools/bin/weed:
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools -c conda-forge seaweedfs=4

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
