# Each target first sets up .venv from the pinned requirements.
# Every path is relative, so the checkout's own path may hold spaces.

PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
CHECK_VERSION := -c 'import sys; sys.exit(not sys.version.startswith("$(PYTHON_VERSION)."))'
# Snakemake needs immutables, which has no wheel. With a no-op compiler it installs as pure Python.
INSTALL_IMMUTABLES := $(INSTALL) --constraint requirements.txt immutables
# snakefmt looks for shfmt on PATH.
SNAKEFMT := PATH="$$PWD/$(BIN):$$PATH" snakefmt
# Idle threads of BLAS and OpenMP would take the other worker's core.
NO_SPINNING := OPENBLAS_THREAD_TIMEOUT=4 OMP_WAIT_POLICY=PASSIVE
PIN := uv pip compile pyproject.toml --quiet --universal --python-version $(PYTHON_VERSION) --no-header --no-annotate

.PHONY: benchmark demo test test-slurm lint format pins

# The whole workflow on synthetic scenes. ARGS go to Snakemake: make demo ARGS=--dry-run
demo: .venv/installed
	$(BIN)/snakemake --cores all $(ARGS)

# Tests on real data are skipped unless MIXDET_SHARED is set. ARGS go to pytest.
# They start hundreds of processes, which would each compile mixdet where Python writes no bytecode.
test: .venv/installed-dev
	$(BIN)/python -m compileall -q src
	$(NO_SPINNING) $(BIN)/pytest --numprocesses 2 $(ARGS)

# The SLURM profile on a real one-node cluster. The script says what that needs.
test-slurm: .venv/installed-dev .venv-slurm/installed
	MIXDET_SLURM_PYTHON="$$PWD/.venv-slurm/bin/python" \
		tests/workflow/with-slurm.sh $(BIN)/pytest tests/workflow/test_slurm.py $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(SNAKEFMT) --check Snakefile workflow
	$(BIN)/snakemake --lint

format: .venv/installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(SNAKEFMT) Snakefile workflow

# Speed against dlib and OpenCV: make benchmark ARGS=VOC2007_DIRECTORY
benchmark: .venv-benchmarks/installed
	.venv-benchmarks/bin/python benchmarks/speed.py $(ARGS)

# Updates the pins to match pyproject.toml; ARGS=--upgrade takes the latest releases. Needs uv.
pins:
	$(PIN) --output-file requirements.txt $(ARGS)
	$(PIN) --output-file requirements-dev.txt --extra dev --constraints requirements.txt $(ARGS)

.venv/installed: .python-version pyproject.toml requirements.txt
	@"$(PYTHON)" $(CHECK_VERSION) || { echo "mixdet needs Python $(PYTHON_VERSION), and PYTHON=$(PYTHON) is not that version. Install it (docs/installing.md), or run make PYTHON=/path/to/python$(PYTHON_VERSION)" >&2; exit 1; }
	test -x $(BIN)/pip && $(BIN)/python $(CHECK_VERSION) || "$(PYTHON)" -m venv --clear .venv
	$(INSTALL_IMMUTABLES) 2>/dev/null || CC=true LDSHARED=true $(INSTALL_IMMUTABLES) --no-cache-dir
	$(INSTALL) --requirement requirements.txt --editable .
	@touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(INSTALL) --requirement requirements-dev.txt
	@touch $@

.venv-benchmarks/installed: requirements.txt benchmarks/requirements.txt
	"$(PYTHON)" -m venv --clear .venv-benchmarks
	grep -v '^opencv-python' requirements.txt | .venv-benchmarks/bin/python -m pip install --quiet \
		--no-deps --requirement /dev/stdin --requirement benchmarks/requirements.txt --editable .
	@touch $@

# Apart from .venv, because the plugin looks for a cluster whenever Snakemake starts.
.venv-slurm/installed: .venv/installed
	$(BIN)/python -m venv .venv-slurm
	.venv-slurm/bin/python -m pip install --quiet --disable-pip-version-check \
		--constraint requirements.txt --editable ".[slurm]"
	@touch $@
