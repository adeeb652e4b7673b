PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint requirements.lock
# One more than two cores, since a test of a real process also waits.
JOBS ?= 3
DAYS ?= 100
# These give a real model server seconds to answer, so they run one at a time.
E2E_ALONE := $(patsubst %,tests/e2e/test_%.py,application healing no_harm proxy servers)

.PHONY: demo package test lint simulate e2e e2e-together e2e-alone lock

demo: $(VENV)/.run  ## Watch probed notice and heal a broken server
	@$(BIN)/probed demo

package:  ## A .deb and an .rpm in dist/; needs x86_64, micromamba, binutils, dpkg-deb and rpmbuild
	@packaging/build dist

test: lint  ## Linter, type checker and the tests that need no root
	$(BIN)/pytest --numprocesses $(JOBS) --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict probed
	$(BIN)/lint-imports

simulate: $(VENV)/.dev  ## The real daemon through DAYS simulated days
	SIMULATED_DAYS=$(DAYS) $(BIN)/pytest tests/simulation/test_days.py --numprocesses 2 --dist worksteal

e2e: e2e-together e2e-alone  ## Real systemd, real model servers; needs root and micromamba

e2e-together: $(VENV)/.dev
	$(BIN)/pytest tests/e2e --numprocesses $(JOBS) --dist loadfile $(E2E_ALONE:%=--ignore=%)

e2e-alone: $(VENV)/.dev
	$(BIN)/pytest $(E2E_ALONE)

lock:  ## Pin every dependency anew; needs uv
	uv pip compile pyproject.toml --quiet --extra dev --universal --python-version 3.11 \
		--upgrade --no-header --no-annotate --output-file requirements.lock

$(VENV)/.run: pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("probed needs Python 3.11 or later; set PYTHON=")'
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.run
	$(PIP) --editable '.[dev]'
	@touch $@
