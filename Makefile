PYTHON ?= python3
VENV ?= .venv
# The release that the project is developed on. `make test-versions` covers the ends of the supported range.
TORCH ?= torch==2.13.0
PYTEST_ARGS ?= -n 2 --dist loadfile
OUT ?= gpu-check-results
BIN := $(VENV)/bin
LIBRARIES := .venv-libraries
DEEPSPEED := .venv-deepspeed

# Some tests of each folder of the source. Together they should take no more than two minutes on two cores.
QUICK_TESTS := \
	tests/adapters/fabric/test_plugin.py \
	tests/adapters/loop/test_loop_guard.py::test_a_healthy_loop_is_checked_in_silence_and_keeps_its_bits \
	tests/adapters/loop/test_loop_guard.py::test_the_default_reaction_names_the_line_and_ends_as_fp32 \
	tests/adapters/trainer/test_shadow.py::test_check_measures_the_real_loss_against_fp32 \
	tests/adapters/trainer/test_shadow.py::test_fault_warns_once_and_health_never \
	tests/adapters/trainer/test_shadow.py::test_raise_stops_before_the_step_is_taken \
	tests/check/test_verdict.py \
	tests/check/test_verdict_terms.py \
	tests/emulator/test_context.py \
	tests/emulator/test_operations.py \
	tests/emulator/test_rounding.py \
	tests/flags \
	tests/guard/failures/test_retry.py::test_the_run_goes_on \
	tests/guard/probes/test_trial_updates.py \
	tests/guard/test_coverage.py \
	tests/guard/test_decide.py \
	tests/guard/test_policy.py \
	tests/guard/test_withdrawal.py \
	tests/locate/test_products.py \
	tests/project/test_docstrings.py \
	tests/project/test_layers.py \
	tests/project/test_private_names.py \
	tests/released \
	tests/replay/test_comparison.py \
	tests/replay/test_journal.py \
	tests/replay/test_splitting.py \
	tests/report \
	tests/strict/test_backward.py \
	tests/strict/test_casts.py \
	tests/strict/test_functions.py \
	tests/strict/test_region.py \
	tests/test_cli.py \
	tests/test_options.py \
	tests/tools/test_doctor.py \
	tests/utils

.PHONY: test test-quick coverage gpu-check demo lint docs dist check-wheel test-versions test-libraries test-deepspeed

test: $(VENV)/.dev
	bash .ci/test $(BIN)/python $(PYTEST_ARGS)

test-quick: $(VENV)/.dev
	$(BIN)/python -m pytest $(QUICK_TESTS) $(PYTEST_ARGS)

coverage: $(VENV)/.dev
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest $(PYTEST_ARGS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage html --quiet
	$(BIN)/coverage report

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
	$(BIN)/mkdocs build --strict

dist: $(VENV)/.dev
	rm -rf dist
	$(BIN)/python -m build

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

# DeepSpeed on two CPU processes. It installs without compiling, but its tests take minutes, so .ci/run leaves them out.
test-deepspeed: $(DEEPSPEED)/.installed
	OMP_NUM_THREADS=1 $(DEEPSPEED)/bin/python -m pytest tests/distributed/test_sharded.py -k zero

$(DEEPSPEED)/.installed: pyproject.toml
	$(PYTHON) -m venv $(DEEPSPEED)
	$(DEEPSPEED)/bin/python -m pip install --quiet "$(TORCH)"
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(DEEPSPEED)/bin/python -m pip install --quiet "$(TORCH)" --editable ".[test]" deepspeed==0.20.4
	touch $@

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)"
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
