PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PROMPT ?= What is the capital of France?
WERROR ?= OFF

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
export ORT_DISABLE_TELEMETRY := 1

NATIVE := $(shell find csrc -type f) CMakeLists.txt pyproject.toml
OUR_CXX := $(filter-out csrc/third_party/%,$(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.inl' -o -name '*.c'))
INSTALL := $(BIN)/pip install --quiet --no-build-isolation -Cbuild-dir=build/cmake -Ccmake.define.CATLASS_WERROR=$(WERROR)

.PHONY: run test test-full lint format docs bench

run: $(VENV)/.built
	$(BIN)/catlass-ep generate "$(MODEL)" --prompt "$(PROMPT)"

test: $(VENV)/.dev
	$(BIN)/pytest -q

# The acceptance cases at full size. Then the kernel tests again, with more examples, under sanitizers.
test-full: test
	CATLASS_FULL_SIZE=1 $(BIN)/pytest -q tests/test_acceptance.py
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --upgrade --target build/sanitized \
		-Cbuild-dir=build/cmake-sanitized -Cinstall.strip=false -Ccmake.define.CATLASS_SANITIZE=address,undefined .
	$(BIN)/python tests/run_sanitized.py build/sanitized

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(OUR_CXX)
	$(BIN)/mypy -p catlass_ep
	$(BIN)/mypy benchmarks

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(OUR_CXX)

docs: $(VENV)/.built
	$(BIN)/python -m catlass_ep.custom_ops._page > docs/operators.md.tmp
	mv docs/operators.md.tmp docs/operators.md

bench: $(VENV)/.dev
	$(BIN)/python benchmarks/decoder.py
	$(BIN)/python benchmarks/existing_models.py
	$(BIN)/python benchmarks/single_nodes.py
	$(BIN)/python benchmarks/operators.py

$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=23.1' 'scikit-build-core>=0.11' 'pybind11>=2.13' cmake ninja
	touch $@

$(VENV)/.built: $(VENV)/.tools $(NATIVE)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/.built
	$(INSTALL) --editable '.[dev]'
	touch $@
