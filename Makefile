PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
AXE := .venv/node_modules/axe-core/axe.min.js

.PHONY: demo service-demo medplum-check test test-all quick lint docs bench accuracy gpu-check

demo: $(INSTALLED)
	$(BIN)/forechart demo $(DEMO)

service-demo: $(INSTALLED)
	$(BIN)/python examples/service_demo.py

medplum-check: $(INSTALLED)
	$(BIN)/python examples/medplum_check.py build/medplum

test: $(INSTALLED) $(AXE)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup -m "not slow"

test-all: $(INSTALLED) $(AXE)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

quick: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup -m quick

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes the site to build/site. With DOCS=--check, a generated page that is out of date fails and is not rewritten.
docs: $(INSTALLED)
	$(BIN)/python tools/reference_pages.py $(DOCS)
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

bench: $(INSTALLED)
	$(BIN)/python benchmarks/speed.py $(ONLY)

accuracy: $(INSTALLED)
	$(BIN)/python benchmarks/accuracy.py $(ONLY)

gpu-check: $(INSTALLED)
	$(BIN)/python benchmarks/gpu_check.py $(GPU_CHECK)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# Without npm, the accessibility tests are skipped.
$(AXE): | $(INSTALLED)
	-npm install --silent --no-save --prefix .venv axe-core@4.14.1
