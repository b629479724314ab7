PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-engines test-cluster lint setup setup-engines

demo: setup  ## Score the example notes, and show what was found.
	rm -rf .venv/demo
	$(BIN)/sdoh score examples/notes.csv -o .venv/demo
	$(BIN)/python examples/show_findings.py .venv/demo

test: setup .venv/models
	$(BIN)/pytest -m "not engines"

test-engines: setup-engines  ## The slower tests: DeepSpeed, vLLM, spaCy, MedCAT and a browser.
	$(BIN)/pytest -m engines --ignore tests/test_cluster.py

test-cluster: setup-engines  ## Jobs and the service on three nodes and an S3 server. Needs root. ONLY=TestScoring runs a part.
	scripts/loopback-only $(BIN)/pytest tests/test_cluster.py -k "$(ONLY)"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: .venv/installed

setup-engines: setup .venv/models .venv/engines

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

.venv/models: .venv/installed tests/download.py
	$(BIN)/python tests/download.py
	touch $@

.venv/engines: .venv/installed $(wildcard scripts/install-*.sh)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[deepspeed]"
	for script in scripts/install-*.sh; do bash $$script .venv || exit; done
	touch $@
