# Every target sets up what it needs in $(VENV), except gpu-check, which uses the packages of $(PYTHON).
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
PY = $(VENV)/bin/python
NATIVE = $(shell find csrc tests -name "*.h" -o -name "*.cpp" -o -name "*.cu")
# Each further architecture takes as long again, so a build in place serves this machine's cards, or else one.
CARDS = $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | tr -d . | grep -x '[0-9]*')
GEOMOPS_CUDA_ARCHS ?= $(or $(sort $(CARDS)),90)

# A module that an earlier build left is kept up to date, so that no test meets a stale one.
BUILT := $(patsubst _%,%,$(basename $(basename $(notdir $(wildcard geomops/_runtime/_*.so)))))
BUILD = GEOMOPS_CUDA_ARCHS="$(GEOMOPS_CUDA_ARCHS)" $(PY) setup.py --quiet build_ext --inplace
PYTEST = -m pytest -q -n auto --maxprocesses 8 --dist worksteal
# The tests that run a kernel on one back end, without those that mostly run torch's own machinery.
KERNEL_TESTS = not (compile or opcheck or transforms or gradcheck)

.PHONY: demo test test-all test-instruction-sets build build-all all-cards lint format bench gpu-check
.PHONY: test-oldest test-wheel test-clang test-neon sanitize clean

# A first demo compiles only the kernels that it runs. `make build` adds the others.
NOT_IN_DEMO = skinning/ gaussian_field grid_sdf interpolat marching_cubes sample_ decimate face_geometry solve \
	nearest_rotation _losses _divergence _moments _confidence _rays _second_backward
demo: export GEOMOPS_WITHOUT = $(if $(BUILT),,$(NOT_IN_DEMO))
demo: build
	$(PY) -m geomops demo $(if $(MESH),"$(MESH)")

# The rehearsal device runs the CUDA module, so the tests build it even for a CPU build of torch.
test: lint
	GEOMOPS_MODULES="native cuda? $(BUILT)" $(BUILD)
	$(PY) $(PYTEST) -m "not exhaustive"

test-all: lint $(VENV)/body.installed build-all
	$(PY) $(PYTEST)

test-instruction-sets: $(VENV)/test.installed build-all
	$(PY) $(PYTEST) -m "not exhaustive" -k "(baseline or avx2) and $(KERNEL_TESTS)"

build: $(VENV)/demo.installed
	GEOMOPS_MODULES="native $$($(PY) -c 'import torch; print("cuda?" * bool(torch.version.cuda))') $(BUILT)" $(BUILD)

build-all: $(VENV)/demo.installed
	$(BUILD)

# The CUDA module as pip builds it, with a binary for each kind of card. It is kept apart from the usual one.
all-cards: $(VENV)/demo.installed
	GEOMOPS_CUDA_ARCHS= GEOMOPS_MODULES=cuda $(PY) setup.py --quiet build_ext -b build/all-cards

lint: $(VENV)/test.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	@$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE) && echo "clang-format: clean"

format: $(VENV)/test.installed
	$(VENV)/bin/ruff format .
	@$(VENV)/bin/clang-format -i $(NATIVE)

bench: $(VENV)/bench.installed build-all
	$(PY) -m benchmarks $(if $(MESHES),--meshes "$(MESHES)") $(if $(OP),-k "$(OP)") $(if $(CPU),--cpu $(CPU)) $(if $(ALL),--all)
	$(PY) -m benchmarks.report

gpu-check:
	$(PYTHON) -m tools.gpu_check $(STAGE) $(if $(OP),--op "$(OP)") $(if $(MESHES),--meshes "$(MESHES)") \
		$(if $(OUT),--out "$(OUT)") $(if $(MINUTES),--minutes $(MINUTES))

# Triton 3.6, which comes with torch 2.11, cannot interpret kernels under NumPy 2.4.
test-oldest:
	$(MAKE) test-wheel VENV=.venv-oldest TORCH="torch==2.11.0 'numpy<2.4'"

# Runs the tests outside the checkout, on a wheel built from the sdist. An existing wheel in dist/ is reused.
test-wheel: $(VENV)/test.installed
	ls dist/*.whl || { $(PY) -m pip install -q build && $(PY) -m build; }
	rm -rf build/wheel && mkdir -p build/wheel
	$(PY) -m pip install -q --no-deps --target build/wheel dist/*.whl
	cp -R tests benchmarks examples tools docs README.md pyproject.toml build/wheel
	cd build/wheel && GEOMOPS_MESHES="$${GEOMOPS_MESHES:-$(CURDIR)/../shared/data}" "$(abspath $(VENV))/bin/python" \
		$(PYTEST) -m "not exhaustive" --ignore tests/test_tooling.py

# A copy of the sources keeps modules that are built differently apart from the usual ones.
COPY_TO = mkdir -p $(1) && tar -c --exclude '*.so' benchmarks csrc docs geomops kernels tests tools setup.py pyproject.toml README.md LICENSE | tar -x -C $(1)
IN_COPY = GEOMOPS_REHEARSAL=0 GEOMOPS_MESHES="$${GEOMOPS_MESHES:-$(CURDIR)/../shared/data}" "$(abspath $(VENV))/bin/python"

# Needs clang. Its build has no OpenMP, so this also tests the threads that macOS gets.
test-clang: $(VENV)/test.installed
	$(call COPY_TO,build/clang)
	cd build/clang && CXX=clang++ CXXFLAGS=-Werror GEOMOPS_CUDA=0 $(IN_COPY) setup.py --quiet build_ext --inplace
	cd build/clang && $(IN_COPY) $(PYTEST) -m "not exhaustive" \
		-k "(baseline or avx or test_concurrency) and $(KERNEL_TESTS)"

# Needs Debian's g++-aarch64-linux-gnu and qemu-user. Only the kernels are emulated; tests/emulated says how.
test-neon: $(VENV)/test.installed build
	rm -rf build/aarch64
	CXX=aarch64-linux-gnu-g++ CXXFLAGS=-Werror GEOMOPS_MODULES=baseline \
		$(PY) setup.py --quiet build_ext -t build/aarch64 -b build/aarch64
	aarch64-linux-gnu-g++ -std=c++17 -O1 -fopenmp -Icsrc tests/emulated/server.cpp \
		$$(ls build/aarch64/*.o | grep -v common-module) -o build/aarch64/server
	GEOMOPS_REHEARSAL=0 GEOMOPS_EMULATED="qemu-aarch64 -L /usr/aarch64-linux-gnu build/aarch64/server" \
		$(PY) $(PYTEST) -m "not exhaustive" -k "emulated and $(KERNEL_TESTS)"

# Needs GCC.
sanitize: $(VENV)/test.installed
	$(call COPY_TO,build/sanitize)
	cd build/sanitize && CXXFLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all" GEOMOPS_CUDA=0 \
		$(IN_COPY) setup.py --quiet build_ext --inplace
	cd build/sanitize && ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		$(IN_COPY) $(PYTEST) --capture=sys \
		-k "(baseline or avx or corrupt or hang or bad_input) and not (gpu or opcheck or transforms or gradcheck)"

clean:
	rm -rf build dist geomops/_runtime/*.so

$(PY):
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install -q "pip>=25.1"

# The .pth file lets the environment import geomops from this folder.
$(VENV)/%.installed: pyproject.toml | $(PY)
	$(PY) -m pip install -q --no-compile $(TORCH) --group $*
	pwd > "$$($(PY) -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/geomops.pth"
	touch $@
