PYTHON ?= python3
BIN := .venv/bin
BENCH := .venv-bench/bin

.PHONY: demo test test-oldest test-newest lint docs soak bench bench-gpu interop install-check

demo: .venv/.ready
	$(BIN)/rbpipe demo

test: .venv/.ready
	$(BIN)/pytest -n 2 --dist loadfile

# Two versions of numba would keep overwriting one cache.
test-oldest test-newest: test-%: .venv-%/.ready
	NUMBA_CACHE_DIR=$(CURDIR)/.venv-$*/kernels .venv-$*/bin/pytest -n 2 --dist loadfile

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# mkdocstrings formats signatures with the ruff that it finds on PATH.
docs: .venv/.ready
	PATH="$(CURDIR)/$(BIN):$$PATH" mkdocs build --strict

soak: .venv/.ready
	$(BIN)/pytest -m soak -n 2 --timeout 3600 -rPfE --show-capture=stdout

bench: .venv-bench/.ready
	$(BENCH)/python -m benchmarks $(ONLY)

bench-gpu: .venv-bench/.ready
	$(BENCH)/python -m benchmarks.gpu

interop: .venv-bench/.ready
	$(BENCH)/pytest -m interop

install-check: .venv/.ready
	PYTHON=$(PYTHON) bash tests/install_check.sh

.venv/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

.venv-bench/.ready: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	$(BENCH)/pip install --quiet -r benchmarks/requirements.txt -e '.[minari,ray,robot]'
	$(BENCH)/pip install --quiet --no-deps lerobot==0.4.4
	touch $@

.venv-oldest/.ready: pyproject.toml tests/lower_bounds.py
	$(PYTHON) -m venv --clear $(@D)
	$(PYTHON) tests/lower_bounds.py > $(@D)/bounds.txt
	$(@D)/bin/pip install --quiet uv
	$(@D)/bin/python -m uv pip install --quiet --compile-bytecode -c $(@D)/bounds.txt -e '.[test]'
	touch $@

# Never up to date, since any day may bring a release.
.venv-newest/.ready: FORCE
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet uv
	$(@D)/bin/python -m uv pip install --quiet --compile-bytecode --upgrade -e '.[test]'
	touch $@

FORCE:
