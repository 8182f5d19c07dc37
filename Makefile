# Every target sets up .venv first, so the machine needs only Python and make.

BIN := .venv/bin
UV := .venv/installer/bin/uv
INSTALL := $(UV) pip install --quiet --python $(BIN)/python --compile-bytecode \
	--constraint constraints.txt
SOURCES := api connectors core jobmanager operators proto state taskmanager

.PHONY: demo demo-cdc test fuzz simulate chaos soak soak-tests servers lint bench proto reference kernels constraints

demo: .venv/.runtime
	$(BIN)/python examples/etl.py

demo-cdc: .venv/.dev
	$(BIN)/python -m tests.postgres.demo

test: servers
	$(BIN)/python -m pytest -n 2 $(ARGS)

fuzz: .venv/.dev
	$(BIN)/python -m tests.fuzz $(ARGS)
	$(BIN)/python -m tests.fuzz --compiled $(ARGS)

simulate: .venv/.dev
	$(BIN)/python -m tests.simulation --seeds 100000 --processes 2 $(ARGS)

soak-tests: servers
	$(BIN)/python -m pytest -m soak $(ARGS)

# Needs root. For a short run: make chaos ARGS="--faults 30 --seed 1"
chaos: servers
	$(BIN)/python -m tests.chaos $(ARGS)

soak: servers
	$(BIN)/python -m tests.chaos.soak $(ARGS)

servers: .venv/.dev
	$(BIN)/python -m tests.support.servers

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m benchmarks.compare $(ARGS)

proto: .venv/.dev
	proto/generate.sh

reference: .venv/.dev
	$(BIN)/python -m tests.docs.reference

# Lists the kernels that the image compiles in, from those that the tests have used.
kernels: .venv/.dev
	$(BIN)/python -m tailrace.kernels record

# Pins every package, keeping the present pins where pyproject.toml allows. ARGS=--upgrade drops them.
constraints: .venv/.uv
	$(UV) pip compile --quiet pyproject.toml --all-extras --universal \
		--no-header --no-annotate --output-file constraints.txt $(ARGS)

# uv finds the Python that .python-version names, or downloads it.
.venv/.uv: .python-version
	python3 -m venv --clear .venv/installer
	.venv/installer/bin/pip install --quiet --disable-pip-version-check --constraint constraints.txt uv
	$(UV) venv --quiet --allow-existing .venv
	touch $@

.venv/.runtime: .venv/.uv pyproject.toml constraints.txt
	$(INSTALL) --editable .
	$(BIN)/python -m compileall -q $(SOURCES)
	touch $@

.venv/.dev: .venv/.runtime
	$(INSTALL) --editable '.[dev]'
	touch $@
