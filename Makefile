PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PROMPT ?= What is the capital of France?
WERROR ?= OFF
SECONDS ?= 1200
SEED ?= 0
ORT_VERSIONS ?= 1.25 1.30
COMMA := ,

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
export ORT_DISABLE_TELEMETRY := 1

NATIVE := $(shell find csrc -type f) CMakeLists.txt pyproject.toml
OUR_CXX := $(filter-out csrc/third_party/%,$(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.inl' -o -name '*.c'))
INSTALL := $(BIN)/pip install --quiet --no-build-isolation -Cbuild-dir=build/cmake -Ccmake.define.CATLASS_WERROR=$(WERROR)

.PHONY: run test test-main test-ascend test-page test-web test-full test-isas test-sanitized test-races test-versions test-packages \
	fuzz dist provider-wheel lint format docs bench always

run: $(VENV)/.built
	$(BIN)/catlass-ep generate "$(MODEL)" --prompt "$(PROMPT)"

PYTEST := $(BIN)/pytest -q -n 2 --dist loadfile
test: test-main
	$(MAKE) test-ascend

test-main: $(VENV)/.dev
	$(PYTEST) -m 'not slow'

# The Ascend tests, beside Huawei's wheels. Those break a plain `import torch`, so they get a venv of their own,
# which borrows all else from ours.
ASCEND := build/ascend
ASCEND_TESTS := OMP_NUM_THREADS=1 TORCH_DEVICE_BACKEND_AUTOLOAD=0 LD_LIBRARY_PATH=$(abspath $(ASCEND))/placeholders $(ASCEND)/bin/python -m pytest -q
test-ascend: $(VENV)/.dev $(ASCEND)/.ready
	$(ASCEND_TESTS) -m 'not slow' tests/ascend/test_*.py
	$(ASCEND_TESTS) -m 'not slow' tests/ascend/on_torch_npu.py

# The server's page in a real browser. Needs chromium on the PATH, such as Debian's.
test-page: $(VENV)/.dev
	$(BIN)/pytest -q tests/cli/in_browser.py

# A portable export in onnxruntime-web. Needs Node.js and npm.
test-web: $(VENV)/.dev
	npm install --silent --no-save --ignore-scripts --prefix build/web onnxruntime-web
	$(BIN)/pytest -q tests/export/in_web.py

test-full: test test-page test-web $(if $(filter x86_64,$(shell uname -m)),test-isas) test-sanitized test-races fuzz test-versions test-packages
	CATLASS_TEST_EXAMPLES=60 $(PYTEST)
	$(ASCEND_TESTS) tests/ascend/on_pypto.py
	$(ASCEND_TESTS) -m slow tests/ascend/test_*.py
	$(ASCEND_TESTS) tests/ascend/on_torch_npu.py tests/ascend/test_calls.py tests/ascend/test_block.py
	CATLASS_FULL_SIZE=1 $(BIN)/pytest -q tests/operators/test_acceptance.py tests/soak.py

SANITIZED := $(BIN)/python tests/run_sanitized.py
KERNEL_TESTS := $(addprefix operators/test_,definitions edges library_edges formats gguf_types rotated repeatability stock_matmul \
	stock_attention stock_layers onnx_backend work_sharing tall_products int8_attention float_layers quantized_graphs) provider/test_weights_option \
	provider/test_plugin provider/test_choosing_kernels \
	provider/test_fusion operators/test_chains operators/test_shortcuts provider/test_kernel_library tools/test_tuning engine/test_batching engine/test_step_plan \
	operators/test_trees operators/test_mxfp4 $(addprefix engine/test_,sampling speculation recurrent_guesses lora saved_prompts images) \
	$(addprefix export/test_,guesser calibration gguf_in_place vision)
test-sanitized: build/sanitized-address
	$(SANITIZED) address $< -n 2 $(KERNEL_TESTS:%=tests/%.py)

test-races: build/sanitized-thread
	$(SANITIZED) thread $< tests/races.py

fuzz: build/sanitized-address
	CATLASS_FUZZ_SECONDS=$(SECONDS) CATLASS_FUZZ_SEED=$(SEED) $(SANITIZED) address $< -rP tests/fuzz

# Always installed anew, since it holds a copy of the Python code too.
build/sanitized-%: $(VENV)/.dev always
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --upgrade --target $@ -Cbuild-dir=build/cmake-$* \
		-Cinstall.strip=false -Ccmake.define.CATLASS_SANITIZE=$(subst address,address$(COMMA)undefined,$*) .

test-versions: $(ORT_VERSIONS:%=build/onnxruntime-%)
	for folder in $(abspath $^); do PYTHONPATH=$$folder $(PYTEST) -m 'not slow' || exit 1; done

build/onnxruntime-%: | $(VENV)/.dev
	$(BIN)/pip install --quiet --no-deps --target $@ 'onnxruntime==$*.*'

# An sdist, and wheels and an archive for each system. Needs micromamba, which fetches each Python's headers.
dist: $(VENV)/.release
	rm -rf dist
	$(BIN)/python release/build.py

# The wheel of onnxruntime-ep-catlass for this machine alone, in build/provider/.
provider-wheel: $(VENV)/.built
	$(BIN)/pip install --quiet wheel
	$(BIN)/python release/provider_wheel.py

# Also needs Debian's wine, wine64, qemu-user and g++-aarch64-linux-gnu.
test-packages: dist $(VENV)/.dev
	$(BIN)/pytest -q -n 2 tests/packages.py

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
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy -p catlass_ep
	$(BIN)/mypy benchmarks release

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(OUR_CXX)

docs: $(VENV)/.built
	$(BIN)/python -m catlass_ep.custom_ops._page > docs/operators.md.tmp
	mv docs/operators.md.tmp docs/operators.md

# A missed target fails the command, but not before the other benchmarks have run.
bench: $(VENV)/.dev
	status=0; for name in decoder startup gguf_files portable images encoders families generation adapters sampling scaling serving heavy_requests tool_loops cliffs existing_models other_tools single_nodes operators variants rotated growth interrupts; do \
		$(BIN)/python benchmarks/$$name.py || status=1; done; exit $$status

$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=23.1' 'scikit-build-core>=0.11' 'pybind11>=2.13' cmake ninja
	touch $@

$(VENV)/.built: $(VENV)/.tools $(NATIVE)
	$(INSTALL) --editable .
	touch $@

# All that `.[dev]` needs but the package itself, so that it can be installed while that compiles.
$(VENV)/.requirements: pyproject.toml | $(VENV)/.tools
	$(BIN)/python -c 'import tomllib; project = tomllib.load(open("$<", "rb"))["project"]; \
		extras = (project["optional-dependencies"][name] for name in ("dev", "export", "ray")); \
		print(*(line for line in sum(extras, project["dependencies"]) if "catlass-ep" not in line), sep="\n")' > $@.txt
	$(BIN)/pip install --quiet --requirement $@.txt
	touch $@

$(VENV)/.release: | $(VENV)/.tools
	$(BIN)/pip install --quiet auditwheel build wheel ziglang==0.16.0
	touch $@

$(VENV)/.dev: $(VENV)/.requirements | $(VENV)/.built
	touch $@

$(ASCEND)/.ready: tests/ascend/placeholders.py | $(VENV)/.tools
	$(BIN)/python -m venv $(ASCEND)
	$(ASCEND)/bin/pip install --quiet --no-deps torch_npu==2.13.0 pypto==0.2.0
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> $$(echo $(ASCEND)/lib/python*/site-packages)/borrowed.pth
	$(ASCEND)/bin/python tests/ascend/placeholders.py $(ASCEND)/placeholders
	touch $@
