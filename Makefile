PYTHON ?= python3
VENV ?= .venv
# The release that the project is developed on. `make test-versions` covers the ends of the supported range.
TORCH ?= torch==2.13.0
PYTEST_ARGS ?= -n 2 --dist loadfile
OUT ?= gpu-check-results
BIN := $(VENV)/bin
LIBRARIES := .venv-libraries

.PHONY: test gpu-check demo lint docs check-wheel test-versions test-libraries

test: $(VENV)/.dev
	bash .ci/test $(BIN)/python $(PYTEST_ARGS)

# Installs nothing, so that it runs on a borrowed machine with the Python that is there.
gpu-check:
	$(PYTHON) -m tests.gpu_check "$(OUT)"

demo: $(VENV)/.base
	$(BIN)/precision-guard demo

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict --quiet

check-wheel: $(VENV)/.dev
	PYTHON="$(PYTHON)" TORCH="$(TORCH)" bash .ci/check-wheel $(BIN)/python

test-versions: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet uv
	bash .ci/test-versions $(BIN)/uv $(PYTEST_ARGS)

# The guard inside other libraries. They are large, and one downloads distilgpt2, so .ci/run leaves this out.
test-libraries: $(LIBRARIES)/.installed
	TEST_LIBRARIES=1 OMP_NUM_THREADS=1 $(LIBRARIES)/bin/python -m pytest tests/libraries

$(LIBRARIES)/.installed: pyproject.toml tests/libraries/requirements.txt
	$(PYTHON) -m venv $(LIBRARIES)
	$(LIBRARIES)/bin/python -m pip install --quiet "$(TORCH)"
	$(LIBRARIES)/bin/python -m pip install --quiet "$(TORCH)" --editable . --requirement tests/libraries/requirements.txt
	touch $@

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)"
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
