# Each target sets up what it needs, in .venv and .cache.

PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
DEVICE ?= cpu
ROUNDS ?= 1000
# The oldest vLLM that the extra supports.
VLLM ?= 0.32.0
# The torch of `make test-apps`. Its torchvision must be of the same build.
APPS_TORCH ?= 2.14.1
# Where the image of `make test-kubernetes` gets torch, such as the index of its CPU build.
TORCH_INDEX_URL ?=
# More than there are cores, since tests also wait.
JOBS ?= $(shell n=$$(nproc); echo $$((n < 7 ? n + 2 : 8)))
QUICK := tests/unit tests/compat/test_protocol.py tests/daemon/test_daemon.py tests/client/test_cli.py

# Put before a command that is only for a machine with a GPU.
ON_A_GPU := test ! -e /dev/nvidiactl ||

BIN := $(abspath $(VENV))/bin
TOOLS := $(abspath .cache/tools)
NODE := $(abspath .cache/kubernetes)
export PATH := $(BIN):$(PATH):$(TOOLS)/bin

# Compiling only what gets imported saves minutes of installing, if the result may be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-slow test-cluster test-kubernetes test-vllm test-vllm-gpu test-apps \
	faults lint benchmark tools

demo: $(VENV)/.installed
	$(BIN)/weightctl demo

# The tests that must run alone all need a GPU, unless they are slow.
test: $(VENV)/.installed-dev tools
	$(BIN)/python tests/support/packages.py
	$(BIN)/pytest -m 'not alone and not slow' -n $(JOBS) --dist worksteal
	$(ON_A_GPU) $(BIN)/pytest --gpu -m 'not alone and not slow' -n $(JOBS) --dist worksteal
	$(ON_A_GPU) $(BIN)/pytest --gpu -m 'alone and not slow'

# For everyday work: logic, the protocol and a running daemon, in under a minute.
test-quick: $(VENV)/.installed-dev
	$(BIN)/pytest -q -x -m 'not alone and not slow' -n $(JOBS) $(QUICK)

# What is slow by nature: the demo, the benchmark, large models, rare packages, long runs.
test-slow: $(VENV)/.installed-dev tools
	$(BIN)/pytest -m 'slow and not alone' -n $(JOBS) --dist worksteal
	$(BIN)/pytest -m 'slow and alone'
	$(ON_A_GPU) $(BIN)/pytest --gpu -m 'slow and not alone' -n $(JOBS) --dist worksteal
	$(ON_A_GPU) $(BIN)/pytest --gpu -m 'slow and alone'

# `make test` on one of conda-forge's Pythons, such as test-python-3.14.
test-python-%:
	test -x .cache/python/$*/bin/python || \
		micromamba create --quiet --yes --prefix $(abspath .cache/python/$*) --channel conda-forge python=$*
	$(MAKE) PYTHON=.cache/python/$*/bin/python VENV=.cache/python/$*-venv test

# Ray, and four nodes in network namespaces that are updated under faults. UPDATES and SEED may be set.
test-cluster: $(VENV)/.installed-dev tools
	@PATH=$$PATH:/usr/sbin:/sbin command -v tc >/dev/null || \
		{ apt-get update -qq && apt-get install -qq -y --no-install-recommends iproute2; }
	CI=1 $(BIN)/pytest -s tests/cluster

# The image and the chart under a real kubelet. Needs root, cgroup v1, apt and micromamba.
test-kubernetes: $(VENV)/.installed-dev tools $(NODE)/images
	tests/kubernetes/isolate.sh $(BIN)/pytest -v -p no:cacheprovider tests/kubernetes

# Debian's packages are only unpacked, so that none starts a service.
$(NODE)/.tools:
	rm -rf $(NODE) && mkdir -p $(NODE)
	micromamba create --quiet --yes --prefix $(NODE)/tools --channel conda-forge \
		'kubernetes-node=1.34' 'kubernetes-client=1.34' buildah cni-plugins netavark runc
	cd $(NODE) && apt-get download containerd debootstrap && \
		for each in *.deb; do dpkg --extract $$each debian && rm $$each || exit; done
	touch $@

$(NODE)/base.tar: $(NODE)/.tools
	rm -rf $(NODE)/base
	DEBOOTSTRAP_DIR=$(NODE)/debian/usr/share/debootstrap unshare --mount --pid --fork \
		$(NODE)/debian/usr/sbin/debootstrap --variant=minbase \
		--include=ca-certificates,python3-venv,python-is-python3 bookworm $(NODE)/base >/dev/null
	tar --create --file $@.part --directory $(NODE)/base --exclude '*.deb' .
	rm -r $(NODE)/base && mv $@.part $@

$(NODE)/images: $(NODE)/base.tar Dockerfile pyproject.toml $(shell find client daemon -name '*.py' -o -name '*.c')
	PATH=$(NODE)/tools/bin:$$PATH TORCH=$(TORCH) TORCH_INDEX_URL=$(TORCH_INDEX_URL) \
		tests/kubernetes/images.sh $(NODE)

# Real vLLM on the CPU: the oldest release, and then the newest. Each has an environment of its own.
test-vllm: test-vllm-$(VLLM) test-vllm-newest

# On a GPU of 80 GB. PYTHON must have vLLM for it, this checkout, hypothesis, pytest and pytest-timeout.
test-vllm-gpu:
	$(PYTHON) -m pytest --gpu tests/vllm/test_gpu.py
	$(PYTHON) tests/vllm/support/speed.py

test-vllm-%:
	test -x .cache/vllm/$*/bin/python || $(PYTHON) -m venv .cache/vllm/$*
	.cache/vllm/$*/bin/pip install --quiet --no-compile torch==$(TORCH) numpy
	.cache/vllm/$*/bin/python tests/vllm/support/environment.py $(if $(filter newest,$*),vllm,vllm==$*)
	.cache/vllm/$*/bin/pip install --quiet --no-compile --editable . hypothesis pytest pytest-timeout
	.cache/vllm/$*/bin/pytest tests/vllm

# Real programs from their own packages, unedited, with and without `weightctl run`.
test-apps:
	test -x .cache/apps/bin/python || $(PYTHON) -m venv .cache/apps
	.cache/apps/bin/pip install --quiet --no-compile torch==$(APPS_TORCH) torchvision \
		--editable '.[apps]' hypothesis psutil pytest pytest-timeout
	.cache/apps/bin/pytest tests/apps
	$(ON_A_GPU) .cache/apps/bin/pytest --gpu tests/apps

# The fault test, for longer than `make test-slow` runs it.
faults: $(VENV)/.installed-dev
	$(BIN)/python tests/support/faults.py $(DEVICE) $(ROUNDS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet --no-compile --editable '.[bench]'
	$(BIN)/python tests/support/releases.py
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.report

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile torch==$(TORCH) numpy
	touch $@

$(VENV)/.installed: $(VENV)/.torch pyproject.toml client/weighthost/_gate/gate.c
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.torch pyproject.toml client/weighthost/_gate/gate.c
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@

# Where these cannot be installed, the tests that need them say so and skip, or fail in CI.
tools:
	@if ! ls $(addprefix $(TOOLS)/bin/,helm kube-apiserver etcd minio python3.11) >/dev/null 2>&1; then \
		micromamba create --quiet --yes --prefix $(TOOLS) --channel conda-forge \
			kubernetes-helm 'kubernetes-server=1.34' etcd minio-server python=3.11 \
		|| echo "micromamba did not install helm, kube-apiserver, etcd, minio and Python" >&2; \
	fi
