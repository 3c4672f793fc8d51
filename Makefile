PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
BACKENDS := $(wildcard src/xipc_*/pyproject.toml)
PYTEST := $(BIN)/python -m pytest -q -ra -n 4 --dist worksteal
CONTRACT := $(PYTEST) --pyargs xipc.contract
STRESS := $(BIN)/python -m pytest -q --pyargs xipc.stress
# A real GPU's free memory is counted for all processes together.
SIDE_BY_SIDE := $(if $(wildcard /dev/nvidiactl),,-n 4 --dist worksteal)
# It puts test drivers under the real bindings: a libamdhip64 that forwards to libcuda, and, where
# there is no NVIDIA GPU, a stand-in libcuda.
ON := $(BIN)/python tests/support/standins.py
C_FILES := $(shell find src tests -name '*.[ch]' -o -name '*.cc')
# These would take `make test` past a quarter of an hour.
SLOW := $(addprefix tests/,project/test_cuda_12.py cli/test_bench.py integrations/test_torchrun_and_ray.py \
	integrations/test_architectures.py integrations/test_torch_route_is_invisible.py \
	project/test_packaging.py project/test_sanitizers.py project/test_examples.py \
	backends/test_contract_can_fail.py sharing/test_fuzz.py)
ENGINES := build/engines
# The oldest glibc that the core's wheel runs on. It is that of PyTorch's wheels.
GLIBC := 2.28
MACHINE := $(shell uname -m)
MANYLINUX := $(CURDIR)/build/manylinux-$(GLIBC)
WHEELS := build/wheels
BACKEND ?= auto
SEED ?= 0
# The tests start thousands of interpreters, and each would compile xipc again.
unexport PYTHONDONTWRITEBYTECODE
# Most of them are forked from one that has done the imports. The tests' own runs of pytest follow.
test slow-tests other-rocms large-pages: export PYTEST_PLUGINS := forked_peers
test slow-tests other-rocms large-pages: export PYTHONPATH := $(CURDIR)/tests/support/plugins

.PHONY: test slow-tests lint docs contract other-rocms large-pages rocm engines wheels stress demo bench

test: $(READY)
	$(MAKE) -j2 --output-sync lint docs contract
	$(PYTEST) --pyargs xipc.stress --xipc-backend=host
	CUDA_DEVICE_MAX_CONNECTIONS=1 $(ON) cuda $(STRESS) --xipc-backend=cuda $(SIDE_BY_SIDE)
	$(PYTEST) tests $(addprefix --ignore=,$(SLOW))

slow-tests: $(READY)
	$(PYTEST) $(SLOW)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/sphinx-build -q --fail-on-warning -c docs -d build/doctrees . build/site

contract: $(READY)
	$(CONTRACT) --xipc-backend=host
	$(ON) cuda $(CONTRACT) --xipc-backend=cuda
	$(ON) hip-7.2 $(CONTRACT) --xipc-backend=hip
	$(ON) third $(CONTRACT) --xipc-backend=third

# The other imitated versions, and 7.2 with the setting that changes how its streams wait.
other-rocms: $(READY)
	$(ON) hip-6.1 $(CONTRACT) --xipc-backend=hip
	$(ON) hip-6.4 $(CONTRACT) --xipc-backend=hip
	$(ON) hip-7.15 $(CONTRACT) --xipc-backend=hip
	GPU_STREAMOPS_CP_WAIT=1 $(ON) hip-7.2 $(PYTEST) --xipc-backend=hip \
		--pyargs $(addprefix xipc.contract.test_,signals events ordering kinds waking)

# As on a kernel with pages of 64 KiB.
large-pages: $(READY)
	$(ON) large_pages $(CONTRACT) --xipc-backend=host
	$(ON) large_pages $(ON) cuda $(CONTRACT) --xipc-backend=cuda

# ROCm's own runtime and compiler, from conda-forge. It needs micromamba, but no GPU.
rocm: $(READY) build/rocm/bin/patchelf
	$(PYTEST) tests/backends/real_rocm.py

build/rocm/bin/patchelf:
	micromamba create -qy -p $(CURDIR)/build/rocm --override-channels -c conda-forge \
		hip-runtime-amd=6.3.3 rocm-device-libs patchelf

# The real vLLM and SGLang, on the CPU and on loopback. They have an environment of their own.
engines: $(ENGINES)/installed
	. $(ENGINES)/vllm.env && python -m pytest -q -ra --confcutdir tests/engines tests/engines/real_*.py
	. $(ENGINES)/vllm.env && python tests/engines/figures.py

$(ENGINES)/built: tests/engines/build.sh
	rm -rf $(ENGINES)
	tests/engines/build.sh $(ENGINES)
	touch $@

$(ENGINES)/installed: $(ENGINES)/built pyproject.toml CMakeLists.txt $(filter src/%,$(C_FILES))
	$(ENGINES)/venv/bin/pip install -q -e .
	touch $@

# Each wheel is built from an sdist, so that it holds nothing that an earlier build left.
# conda-forge's gcc adds an rpath, by which the module would look for libc here on every machine.
wheels: export PATH := $(MANYLINUX)/bin:$(PATH)
wheels: $(MANYLINUX)/ready
	rm -rf $(WHEELS) dist/xipc*.whl
	for project in . $(dir $(BACKENDS)); do \
		CC=gcc CFLAGS= LDFLAGS= python -m build -q -o $(WHEELS) $$project || exit; \
	done
	python -m wheel unpack -d $(WHEELS)/core $(WHEELS)/xipc-*.whl
	patchelf --remove-rpath $(WHEELS)/core/*/xipc/_native/*.so
	python -m wheel pack -d $(WHEELS) $(WHEELS)/core/*
	python -m auditwheel repair -w dist --only-plat \
		--plat manylinux_$(subst .,_,$(GLIBC))_$(MACHINE) $(WHEELS)/xipc-*.whl
	cp $(WHEELS)/*-any.whl dist

$(MANYLINUX)/ready:
	micromamba create -qy -p $(MANYLINUX) --override-channels -c conda-forge \
		gcc=14 sysroot_linux-$(subst x86_64,64,$(MACHINE))=$(GLIBC) patchelf python=3.11 pip
	$(MANYLINUX)/bin/python -m pip install -q "auditwheel>=6" "build>=1.4" wheel
	touch $@

stress: $(READY)
	$(STRESS) --xipc-long --xipc-backend=$(BACKEND) --xipc-seed=$(SEED)
	$(BIN)/python -m pytest -qs tests/integrations/test_architectures.py --xipc-long --xipc-seed=$(SEED)

demo: $(READY)
	$(BIN)/xipc demo

bench: $(READY)
	$(BIN)/xipc bench

# pip compiles every file, on one core. A file that this Python cannot compile is no error.
$(READY): pyproject.toml CMakeLists.txt $(BACKENDS) $(filter src/%,$(C_FILES)) $(wildcard src/xipc/backend/*.cuh)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q "pip>=25.1"
	$(BIN)/pip install -q --no-compile --group dev -e . $(addprefix -e ,$(dir $(BACKENDS)))
	$(BIN)/python -m compileall -qq -j0 -x /tests/ .venv/lib || true
	touch $@
