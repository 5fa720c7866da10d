PYTHON ?= python3
VENV ?= .venv
LOCK ?= requirements/oldest.txt
# Extra arguments for the target's program: make test ARGS="tests/e2e -k streak"
ARGS ?=
# Most tests wait for other processes, so runners may outnumber cores. JOBS=0 runs in one process.
JOBS ?= 3

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed-$(notdir $(LOCK))
COMPILE := uv pip compile --quiet --universal --no-header --no-annotate

.PHONY: demo test test-fast lint chaos bench env lock

demo: env
	@exec $(BIN)/python -m project.demo $(ARGS)

test: env
	$(BIN)/python -m pytest --numprocesses=$(JOBS) --dist=loadfile \
		-m "not (servers or browser or promtool)" $(ARGS)

# Only what runs in the test process. That is bound by the CPU, so one runner for each core.
test-fast: env
	$(BIN)/python -m pytest --numprocesses=auto --dist=worksteal tests/rules tests/contract \
		tests/operator -m "not (site or servers or browser or promtool)" $(ARGS)

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python manage.py makemigrations --check --dry-run

chaos: env
	$(BIN)/python -m tests.chaos $(ARGS)

bench: env
	$(BIN)/python -m benchmarks $(ARGS)

env: $(INSTALLED)

$(INSTALLED): $(LOCK)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"Python 3.11 or newer is needed. Name one: make PYTHON=python3.11 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps -r $(LOCK)
	@touch $@

# Needs uv. Existing pins are kept unless ARGS=--upgrade.
lock:
	$(COMPILE) $(ARGS) pyproject.toml --all-extras --group dev --group oldest \
		--python-version 3.11 -o requirements/oldest.txt
	$(COMPILE) $(ARGS) pyproject.toml --all-extras --group dev --group middle \
		--python-version 3.12 -o requirements/middle.txt
	$(COMPILE) $(ARGS) pyproject.toml --all-extras --group dev --group newest-with-beat \
		--python-version 3.13 -o requirements/newest-with-beat.txt
	$(COMPILE) $(ARGS) pyproject.toml --extra apprise --extra metrics --group dev --group newest \
		--python-version 3.14 -o requirements/newest.txt
	$(COMPILE) $(ARGS) --group mysql --python-version 3.11 -o requirements/mysql.txt
	$(COMPILE) $(ARGS) --group benchmarks --constraint requirements/middle.txt \
		--python-version 3.11 -o requirements/benchmarks.txt
