PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
CPP := $(shell find csrc benchmarks -name '*.cpp' -o -name '*.h')
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(filter-out csrc/tests/% benchmarks/%,$(CPP))

# Tests start hundreds of processes, each of which would otherwise compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench race bench-gpu gpu-bundle test test-gpu test-large fuzz lint format docs clean

bench: .venv/base.stamp
	$(BIN)/tierline bench --model $(MODEL) throughput --streaming

race: .venv/base.stamp
	$(BIN)/pip install --quiet matplotlib
	$(BIN)/python -m benchmarks.race $(RACE)

test: .venv/dev.stamp
	$(BIN)/pytest --numprocesses=2 --dist=loadgroup

test-gpu: .venv/dev.stamp
	$(BIN)/pytest -m gpu

bench-gpu: .venv/dev.stamp
	$(BIN)/python -m benchmarks.gpu

gpu-bundle: .venv/bundle.stamp
	$(BIN)/python -m scripts.gpu_bundle.build dist/tierline-gpu.tar.gz

test-large: .venv/dev.stamp build/frameworks/stamp
	$(BIN)/pytest -m large

fuzz: .venv/dev.stamp
	$(BIN)/pytest tests/fuzz --hypothesis-profile=fuzz --timeout=0

lint: .venv/dev.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(CPP)

format: .venv/dev.stamp
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CPP)

docs: .venv/base.stamp
	$(BIN)/python scripts/settings_reference.py > docs/settings-reference.md

clean:
	rm -rf .venv build dist

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Apart from .venv, since the agent frameworks pin versions of their own.
build/frameworks/stamp: tests/server/frameworks/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

.venv/bundle.stamp: | $(BIN)/pip
	$(BIN)/pip install --quiet packaging
	touch $@

.venv/base.stamp: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev.stamp: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]' --config-settings=cmake.define.TIERLINE_WERROR=ON
	touch $@ .venv/base.stamp
