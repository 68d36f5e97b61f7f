PYTHON ?= python3
PORT ?= 8000
VENV ?= .venv
DJANGO ?= django
EXTRAS := drf,ninja,oauth,otel,pages,redis
BIN := $(VENV)/bin
# With a seed, so that the order of a set is the same in every run.
SEEDED := env PYTHONHASHSEED=0
PYTEST := $(SEEDED) $(BIN)/python -m pytest
# Other people's clients and sites run with no network but loopback.
ISOLATED := tests/clients/isolated
# More workers than two cores need, as tests/live spends half its time waiting. Each takes a whole
# file at a time, in the order that tests/conftest.py gives, so a file's servers start only once.
WORKERS ?= 3
PARALLEL ?= -n $(WORKERS) --dist loadfile --no-loadscope-reorder
# These kill, starve and race real servers, or open many pages to compare them with tools.
SLOW := $(patsubst %,tests/live/test_%.py, \
	faults host_site limits locks repeats stored truthfulness withdrawal workers) \
	tests/modeladmin/test_parity.py tests/modeladmin/test_tables.py
# Or each server that a test starts would compile the whole package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow test-services test-browser test-install test-clients test-sites \
	test-lowest conformance conformance-server lint docs benchmark screenshots

run: $(VENV)/demo.stamp
	$(BIN)/python manage.py migrate --verbosity 0
	@$(BIN)/python manage.py prepare_demo --port $(PORT)
	$(BIN)/uvicorn --host 127.0.0.1 --port $(PORT) project.asgi:application

test: $(VENV)/test.stamp
	$(PYTEST) $(PARALLEL) $(addprefix --ignore ,$(SLOW))

test-slow: $(VENV)/test.stamp
	$(PYTEST) $(PARALLEL) $(SLOW)

test-services: $(VENV)/test.stamp
	$(BIN)/python -m tests.support.services $(PYTEST) $(PARALLEL) --migrations

test-browser: WORKERS = 2
test-browser: $(VENV)/test.stamp tests/browser/node_modules
	$(ISOLATED) $(PYTEST) $(PARALLEL) -m browser

# Its few tests are long and share nothing.
test-install: PARALLEL = -n $(WORKERS) --dist worksteal
test-install: $(VENV)/test.stamp
	$(PYTEST) $(PARALLEL) -m install

test-clients: $(VENV)/test.stamp tests/clients/node_modules/installed.stamp
	$(ISOLATED) $(PYTEST) -m clients tests/clients

# Each site pins Django and much else, so has an environment of its own. pretalx needs Python 3.13.
test-sites:
	$(MAKE) VENV=.venv-pretalx EXTRAS=drf .venv-pretalx/pretalx.stamp
	$(ISOLATED) $(SEEDED) .venv-pretalx/bin/python -m pytest --confcutdir tests/sites \
		--ds tests.sites.conference.settings tests/sites/check_pretalx.py
	$(MAKE) VENV=.venv-wagtail EXTRAS=ninja .venv-wagtail/wagtail.stamp
	$(ISOLATED) $(SEEDED) .venv-wagtail/bin/python -m pytest --confcutdir tests/sites \
		--ds tests.sites.cms.settings tests/sites/check_wagtail.py tests/sites/check_ninja_extra.py

# A new environment each time, as uv would keep a version that is installed already.
test-lowest: $(VENV)/uv.stamp
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-lowest
	$(BIN)/uv pip install --quiet --python .venv-lowest --resolution lowest-direct \
		--compile-bytecode --editable '.[$(EXTRAS)]' --group test
	$(SEEDED) .venv-lowest/bin/python -m pytest $(PARALLEL) --ignore tests/live

conformance: $(VENV)/test.stamp tests/conformance/node_modules
	$(ISOLATED) $(PYTEST) -m node -rP

conformance-server: $(VENV)/test.stamp
	$(BIN)/python -m tests.conformance.serve $(PORT)

lint: $(VENV)/test.stamp $(VENV)/lint.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python manage.py makemigrations --check --dry-run
	$(BIN)/python -m benchmarks --help >/dev/null

# Always from scratch, as Sphinx warns only of the pages that it rereads.
docs: $(VENV)/docs.stamp
	rm -rf build/docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . build/docs
	cp build/docs/README.html build/docs/index.html

benchmark: $(VENV)/test.stamp
	$(BIN)/python -m benchmarks $(ARGS)

screenshots: $(VENV)/test.stamp tests/browser/node_modules
	$(BIN)/python -m tests.browser.screenshots

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade 'pip>=25.1'

$(VENV)/%.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$(EXTRAS)]' --group $* '$(DJANGO)'
	touch $@

tests/browser/node_modules tests/conformance/node_modules: %/node_modules: %/package.json
	cd $* && npm install --no-package-lock --no-audit --no-fund
	touch $@

# An install script may start its client, so the scripts run apart, with no network.
tests/clients/node_modules/installed.stamp: tests/clients/package.json
	cd tests/clients && npm install --ignore-scripts --no-package-lock --no-audit --no-fund
	cd tests/clients && ./isolated env -i PATH="$$PATH" HOME="$$PWD/node_modules/.home" \
		npm rebuild @anthropic-ai/claude-code opencode-ai
	touch $@
