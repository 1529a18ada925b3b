PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n 2 --dist worksteal

# Jobs start many interpreters, and each would compile Shoal anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-frameworks test-pretrained test-clusters test-long test-image test-wheel tools chaos simulate demo lint bench crds

# More processes than cores fill the time in which a test waits for a timeout.
test: .venv/.dev
	$(PYTEST) -n 4 -m 'not long' tests --ignore tests/clusters --ignore tests/frameworks

# Their jobs fork from a template of their own, which takes a while to import the frameworks.
test-frameworks: .venv/.dev
	$(PYTEST) -m 'not long' tests/frameworks

test-pretrained: .venv/.dev
	PRETRAINED=distilbert/distilgpt2 $(BIN)/pytest -q tests/frameworks -k pretrained

# This and chaos need root, and Debian or Ubuntu.
test-clusters: tools
	PATH="$(CURDIR)/.tools/seaweedfs/bin:$$PATH" $(PYTEST) -n 3 tests/clusters -m 'not kubernetes and not long'
	$(PYTEST) tests/clusters -m 'kubernetes and not long'

test-long: tools .tools/apptainer/bin/apptainer .tools/nfs/initrd
	tests/clusters/install.sh mariadb-server slurmdbd
	$(PYTEST) -m long tests --ignore tests/clusters --ignore tests/frameworks
	$(INSTALL) mlflow-skinny wandb
	$(PYTEST) -m long tests/frameworks
	$(BIN)/pytest -q -m long tests/clusters

tools: .venv/.dev .tools/seaweedfs/bin/weed .tools/.debian .tools/.kubernetes

test-image:
	tests/image.sh

test-wheel:
	PYTHON=$(PYTHON) tests/wheel.sh

chaos: .venv/.dev .tools/.debian
	$(BIN)/python -m tests.clusters.chaos $(CHAOS)
	$(BIN)/python -m tests.clusters.chaos --shards 2 --faults 100 $(CHAOS)

simulate: .venv/.dev
	$(BIN)/python -m tests.training.simulation $(SCHEDULES)

demo: .venv/.demo
	$(BIN)/shoal demo

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A test compares the chart with `shoal operator manifests`.
crds: .venv/.dev
	$(BIN)/shoal operator manifests --mpijob >deploy/chart/crds/definitions.yaml

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(MEASURES)

INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt

.tools/seaweedfs/bin/weed:
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/seaweedfs -c conda-forge seaweedfs=4

.tools/apptainer/bin/apptainer:
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/apptainer -c conda-forge apptainer

.tools/nfs/initrd: tests/clusters/nfs-testbed.sh
	tests/clusters/nfs-testbed.sh install .tools/nfs

.tools/.debian: tests/clusters/install.sh
	tests/clusters/install.sh
	mkdir -p .tools && touch $@

# After the others: it needs apt's lists, and micromamba's cache to itself.
.tools/.kubernetes: tests/clusters/kubernetes-testbed.sh | .tools/.debian .tools/seaweedfs/bin/weed
	tests/clusters/kubernetes-testbed.sh install .tools/kubernetes
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e '.[demo]'
	touch $@

# pip would compile everything, on one core. The test bed's user cannot store what is left out,
# and a few files are for other Pythons.
SELDOM_IMPORTED := /(tests|testing/_internal|transformers/models|kubernetes/(aio|client/api))/
.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --no-compile -e '.[demo,dev,etcd,kubernetes,lightning,s3,transformers]'
	$(BIN)/python -m compileall -qq -j 0 -x '$(SELDOM_IMPORTED)' .venv/lib || true
	touch $@

.venv/.bench: .venv/.dev benchmarks/requirements.txt
	$(INSTALL) -r benchmarks/requirements.txt
	touch $@
