# Every target sets up what it needs in $(VENV), except gpu-check, which uses the packages of $(PYTHON).
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
PY = $(VENV)/bin/python
NATIVE = $(shell find csrc tests/rehearsal -name "*.h" -o -name "*.cpp" -o -name "*.cu")
# Each further architecture takes as long again, so a build in place serves this machine's cards, or else one.
CARDS = $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | tr -d . | grep -x '[0-9]*')
GEOMOPS_CUDA_ARCHS ?= $(or $(sort $(CARDS)),90)

.PHONY: demo test build all-cards lint format bench gpu-check test-oldest test-wheel cross-compile sanitize clean

demo: build
	$(PY) -m geomops demo $(if $(MESH),"$(MESH)")

test: lint build
	$(PY) -m pytest -q -n auto --maxprocesses 8 --dist worksteal

build: $(VENV)/demo.installed
	GEOMOPS_CUDA_ARCHS="$(GEOMOPS_CUDA_ARCHS)" $(PY) setup.py --quiet build_ext --inplace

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

bench: $(VENV)/bench.installed build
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
	cp -R tests benchmarks examples docs README.md pyproject.toml build/wheel
	cd build/wheel && GEOMOPS_MESHES="$${GEOMOPS_MESHES:-$(CURDIR)/../shared/data}" "$(abspath $(VENV))/bin/python" \
		-m pytest -q -n auto --maxprocesses 8 --dist worksteal --ignore tests/test_tooling.py

# Needs Debian's g++-aarch64-linux-gnu.
cross-compile: $(VENV)/demo.installed
	CXX=aarch64-linux-gnu-g++ GEOMOPS_MODULES=baseline $(PY) setup.py --quiet build_ext -t build/aarch64 -b build/aarch64

# Needs GCC. A copy of the sources keeps the instrumented modules apart from the usual ones.
sanitize: $(VENV)/test.installed
	mkdir -p build/sanitize
	tar -c --exclude '*.so' csrc geomops kernels tests setup.py pyproject.toml README.md LICENSE | tar -x -C build/sanitize
	cd build/sanitize && CXXFLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all" GEOMOPS_CUDA=0 \
		"$(abspath $(VENV))/bin/python" setup.py --quiet build_ext --inplace
	cd build/sanitize && ASAN_OPTIONS=detect_leaks=0 GEOMOPS_REHEARSAL=0 \
		GEOMOPS_MESHES="$${GEOMOPS_MESHES:-$(CURDIR)/../shared/data}" \
		LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		"$(abspath $(VENV))/bin/python" -m pytest -q -n auto --maxprocesses 8 --capture=sys \
		-k "(baseline or avx or corrupt or hang or bad_input) and not (gpu or opcheck or transforms or gradcheck)"

clean:
	rm -rf build dist geomops/_runtime/*.so

$(PY):
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install -q "pip>=25.1"

# The .pth file lets the environment import geomops from this folder.
$(VENV)/%.installed: pyproject.toml | $(PY)
	$(PY) -m pip install -q $(TORCH) --group $*
	pwd > "$$($(PY) -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/geomops.pth"
	touch $@
