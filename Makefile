PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
MINIO ?= $(or $(shell command -v minio),$(VENV)/minio/bin/minio)

.PHONY: test test-s3 torture demo lint format benchmark

test: $(READY)
	$(BIN)/pytest -n 2

test-s3: $(READY) $(MINIO)
	$(BIN)/pytest -n 2 -m s3 --minio=$(MINIO)

torture: $(READY) $(MINIO)
	$(BIN)/pytest -n 2 tests/proofs --torture --minio=$(MINIO)

demo: $(READY)
	$(BIN)/python examples/demo.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

benchmark: $(READY) $(MINIO)
	$(BIN)/python -m benchmarks --minio=$(MINIO)

$(VENV)/minio/bin/minio: | $(READY)
	installer=$$(command -v micromamba || command -v mamba || command -v conda) \
		|| { echo "MinIO comes from conda-forge: install micromamba, or set MINIO=path/to/minio"; exit 1; }; \
		"$$installer" create --quiet --yes --prefix $(abspath $(VENV))/minio --override-channels -c conda-forge minio-server

$(READY): requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@
