PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
MINIO ?= $(or $(shell command -v minio),$(VENV)/minio/bin/minio)
# Hundreds of child processes import the package, and would each compile it where Python writes no bytecode.
PYTEST = $(BIN)/python -m compileall -q ckptkit && $(BIN)/pytest -n 2 --dist worksteal
DEMO := build/demo
# What only test-mounts and test-windows need.
TOOLS ?= build/tools
WINDOWS := $(abspath $(TOOLS))/windows
CONDA_CREATE = $(or $(firstword $(shell command -v micromamba || command -v mamba || command -v conda)), \
	$(error $@ comes from conda-forge: install micromamba, or for MinIO set MINIO=path/to/minio)) \
	create --quiet --yes --override-channels -c conda-forge

.PHONY: test test-slow test-s3 test-tools test-drills test-examples test-gpu test-mounts test-windows torture demo lint format benchmark

test: $(READY)
	$(PYTEST)

test-s3: $(READY) $(MINIO)
	$(PYTEST) -m s3 --minio=$(MINIO)

test-slow test-tools test-drills test-examples: test-%: $(READY)
	$(PYTEST) -m $*

test-mounts: $(READY) $(MINIO) $(TOOLS)/fuse/mfusepy.py
	$(PYTEST) -m mount --minio=$(MINIO) --mounts=$(TOOLS)/fuse

# torch starts under Wine only with KMP_AFFINITY disabled. It gets Microsoft's C and C++ runtime, since with Wine's own
# each of its exceptions corrupts the heap. Python does not start there if its output goes straight to a file.
test-windows: SHELL := bash -o pipefail
test-windows: $(WINDOWS)/.ready
	WINEPREFIX=$(WINDOWS)/wine WINEDEBUG=-all KMP_AFFINITY=disabled PYTHONPATH= \
		WINEDLLOVERRIDES='ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b;winedbg.exe=d' \
		wine $(WINDOWS)/python/python.exe -m pytest -p no:cacheprovider -m "not s3 and not mount" </dev/null 2>&1 | cat

# It installs nothing, and uses the torch that PYTHON already has.
test-gpu:
	$(PYTHON) -m benchmarks.gpu

torture: $(READY) $(MINIO)
	$(PYTEST) -m "" tests/proofs tests/test_attach_*.py -k "proofs or at_each_change" --torture --minio=$(MINIO)

# It sees the packages of PYTHON, so a torch that is already there is used. Otherwise it gets the tested one.
demo: $(DEMO)/.ready
	$(DEMO)/bin/python examples/demo.py

$(DEMO)/.ready: pyproject.toml
	$(PYTHON) -m venv $(DEMO)
	$(PYTHON) -c 'import site; print(*site.getsitepackages(), sep="\n")' \
		> "$$($(DEMO)/bin/python -c 'import site; print(site.getsitepackages()[0])')/outer.pth"
	$(DEMO)/bin/python -c 'import torch' 2>/dev/null || $(DEMO)/bin/pip install --quiet $$(grep ^torch== requirements-dev.txt)
	$(DEMO)/bin/pip install --quiet --editable .
	touch $@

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
	$(CONDA_CREATE) --prefix $(abspath $(VENV))/minio minio-server

$(TOOLS)/fuse/mfusepy.py: | $(READY)
	$(BIN)/pip install --quiet --target $(@D) mfusepy==3.1.1

# torch comes without dependencies, since pip would pick those for Linux. NumPy, safetensors and pydantic are
# older versions that load under Wine 8.
$(WINDOWS)/.ready: PIP = $(BIN)/pip install --quiet --no-compile --target $(WINDOWS)/python/Lib/site-packages \
	--platform win_amd64 --python-version 3.11 --only-binary=:all: --constraint $(WINDOWS)/pins.txt
$(WINDOWS)/.ready: requirements-dev.txt | $(READY)
	@command -v wine >/dev/null || { echo "Install Wine first: on Debian, the packages wine and wine64"; exit 1; }
	rm -rf $(WINDOWS)
	$(CONDA_CREATE) --prefix $(WINDOWS)/python --platform win-64 python=3.11
	sed -e 's/^numpy==.*/numpy==1.26.4/' -e 's/^safetensors==.*/safetensors==0.4.3/' \
		-e 's/^pydantic==.*/pydantic==2.6.4/' requirements-dev.txt > $(WINDOWS)/pins.txt
	$(PIP) --no-deps torch torchdata torchmetrics
	$(PIP) attrs click colorama filelock fsspec hypothesis jinja2 lightning-utilities networkx numpy omegaconf psutil \
		pydantic pytest rich s3fs safetensors sympy tenacity tqdm typing-extensions xxhash zlib-ng
	touch $@

$(READY): requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@
