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

.PHONY: run test test-full test-isas lint format docs bench

run: $(VENV)/.built
	$(BIN)/catlass-ep generate "$(MODEL)" --prompt "$(PROMPT)"

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist loadfile

# The acceptance cases at full size. Then the kernel tests again, with more examples, under sanitizers.
test-full: test $(if $(filter x86_64,$(shell uname -m)),test-isas)
	CATLASS_FULL_SIZE=1 $(BIN)/pytest -q tests/test_acceptance.py
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --upgrade --target build/sanitized \
		-Cbuild-dir=build/cmake-sanitized -Cinstall.strip=false -Ccmake.define.CATLASS_SANITIZE=address,undefined .
	$(BIN)/python tests/run_sanitized.py build/sanitized

# On x86-64: the Arm tiles under qemu-user, and AVX-VNNI's in AVX-512's encoding. Needs Debian's
# g++-aarch64-linux-gnu and qemu-user.
RUNNER := cmake -G Ninja -DCMAKE_BUILD_TYPE=Release -DSKBUILD_PROJECT_VERSION=0 -DCATLASS_OP_RUNNER=ON -DCATLASS_WERROR=ON
test-isas: $(VENV)/.dev
	$(RUNNER) -B build/arm -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	$(RUNNER) -B build/evex
	cmake --build build/arm
	cmake --build build/evex
	$(BIN)/pytest -q tests/emulated.py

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

# A missed target fails the command, but not before the other benchmarks have run.
bench: $(VENV)/.dev
	status=0; for name in decoder generation cliffs existing_models single_nodes operators; do \
		$(BIN)/python benchmarks/$$name.py || status=1; done; exit $$status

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
