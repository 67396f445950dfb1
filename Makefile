PYTHON ?= python3
BIN := .venv/bin
# Or each of the many short keelvm processes would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
IS_ARM := $(filter aarch64,$(shell uname -m))
# The tests' inputs and yardsticks, and a compiler for the tuned kernel. keelvm needs none of them.
# With mmdebstrap and uidmap, it builds an image with no VM.
APT_TESTS := bc bison chromium curl e2fsprogs flex gcc git gpg gpg-agent iproute2 libarchive-tools \
             libc6-dev libelf-dev mmdebstrap openssh-client python3-venv qemu-system-arm \
             patchelf qemu-system-x86 qemu-user qemu-utils rsync skopeo squashfs-tools \
             squashfs-tools-ng strace uidmap umoci zstd
# Debian's npm would replace a Node from elsewhere.
APT_TESTS += $(if $(shell command -v npm),,npm)
# Each has an environment of its own, since they are heavy and may conflict.
FRAMEWORKS := harbor mcp inspect pydantic-ai deepagents ray
TESTED_WITH_harbor := mini-swe-agent
EXTRA_harbor := ray
# Harbor needs a later Python than keelvm does.
VERSION_harbor := 3.12
TESTED_WITH_deepagents := langchain-tests
TESTED_WITH_ray := e2b==2.68.0
ON_ARM64 := services test_core.py test_disk.py test_network.py test_seal.py test_snapshots.py
ON_ARM64 += test_mounts.py test_systemd.py mirrors/test_docker.py mirrors/test_dockerfile.py
LOCKS := qemu_tests/integrations
# For CI, one job in real VMs through each adapter.
ADAPTER_JOBS := session_with_a_rollback or example_scores or manuals_agent or serves_both_apis or oracle_solves or swe_bench

.PHONY: demo test test-slow test-huge test-arm64 bench soak picture lint generate setup lock
.PHONY: test-packages huge-packages test-integrations test-adapters test-agents

demo: setup
	@$(BIN)/python examples/demo/demo.py

test: setup test-packages
	$(BIN)/pytest -n 2 --dist loadgroup -m "not slow and not huge"

test-slow: setup test-packages
	$(BIN)/pytest -n 2 --dist loadgroup -rs -m "slow and not huge"

test-huge: setup test-packages huge-packages
	$(BIN)/pytest -n 2 --dist loadgroup -m huge
	$(MAKE) test-arm64

test-agents: setup test-packages
	$(BIN)/pytest -n 2 -m "slow or huge" qemu_tests/agents/test_real.py $(ARGS)

test-arm64: setup test-packages
	KEELVM_ARCH=arm64 $(BIN)/pytest -n 2 --dist loadgroup -m "not huge" --timeout 3600 $(ARGS) \
	    $(ON_ARM64:%=qemu_tests/%)

test-integrations: $(FRAMEWORKS:%=test-with-%)

test-adapters: setup test-packages
	$(MAKE) -j2 --output-sync test-integrations ARGS="-k '$(ADAPTER_JOBS)'"

test-with-%: .venv/%/ready
	.venv/$*/bin/pytest -c $(LOCKS)/pytest.ini $(LOCKS)/test_$(subst -,_,$*).py $(ARGS)

bench: setup test-packages
	@$(BIN)/python -m qemu_tests.benchmarks $(ARGS)

soak: setup test-packages
	@$(BIN)/python -m qemu_tests.soak $(ARGS)

picture: setup test-packages
	$(BIN)/python -m qemu_tests.picture

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: setup
	PYTHONPATH=build $(BIN)/python -m codegen

setup: .venv/ready

test-packages: WANTED = $(APT_TESTS)
huge-packages: WANTED = $(if $(IS_ARM),,gcc-aarch64-linux-gnu)
test-packages huge-packages:
	@command -v apt-get >/dev/null || exit 0; \
	missing=$$(for name in $(WANTED); do \
	    dpkg-query -W -f='$${db:Status-Status}' $$name 2>/dev/null | grep -qx installed || echo $$name; \
	done); \
	if [ -n "$$missing" ]; then \
	    sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); \
	    grep -qx ID=debian /etc/os-release && $$sudo true || exit 0; \
	    echo "Installing with $${sudo:+sudo }apt-get:" $$missing >&2; \
	    $$sudo apt-get update -qq; \
	    $$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $$missing >&2; \
	fi

.venv/ready: requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit(f"keelvm needs Python 3.11 or later, and {sys.executable} is {sys.version.split()[0]}: run make PYTHON=python3.12, or another")'
	@echo "Installing Python packages into .venv" >&2
	@# Debian and Ubuntu keep the pip of a new environment in a package of its own.
	@$(PYTHON) -m venv .venv >/dev/null || \
	    { $(PYTHON) -m venv --clear --without-pip .venv && $(PYTHON) -m pip --python $(BIN)/python install --quiet pip; } || \
	    { echo "$(PYTHON) has no pip: install python3-venv, or name another as PYTHON=" >&2; exit 1; }
	@$(BIN)/pip install --quiet --no-deps --requirement requirements.lock
	@$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	@touch $@

.PRECIOUS: .venv/%/ready
.venv/%/ready: $(LOCKS)/%.lock pyproject.toml | setup
	@echo "Installing Python packages into .venv/$*" >&2
	@$(if $(VERSION_$*),$$(qemu_tests/integrations/python.sh $(VERSION_$*)),$(PYTHON)) -m venv --clear .venv/$*
	@.venv/$*/bin/pip install --quiet --no-deps --no-compile --requirement $<
	@.venv/$*/bin/pip install --quiet --no-deps --no-build-isolation --editable .
	@touch $@

# Needs uv. Afterwards, bring build/keelvm_build/guest-requirements.txt in line.
lock:
	uv pip compile --quiet --upgrade --extra dev --python-version 3.11 --no-header --no-annotate \
	    --no-strip-markers pyproject.toml --output-file requirements.lock
	$(MAKE) $(FRAMEWORKS:%=lock-%)

lock-%:
	echo editables hatchling pytest pytest-timeout $(TESTED_WITH_$*) | tr ' ' '\n' | \
	    uv pip compile --quiet --upgrade --extra $* --extra $(or $(EXTRA_$*),gateway) --no-header \
	    --python-version $(or $(VERSION_$*),3.11) --no-annotate pyproject.toml - --output-file $(LOCKS)/$*.lock
