PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.installed
TEST_TOOLS := $(INSTALLED) contracts/node_modules
# The oldest Flower that we support, and one in the middle. `make test` has the newest.
FLOWERS ?= 1.23 1.30
# These test the protocol, which is the same beside every Flower, and would double the time.
PROTOCOL_TESTS := damage exact_sums faults housekeeping membership policy random_apps \
	resume secrecy threat_model
BASE_TESTS := tests/flower tests/state tests/supernode $(PROTOCOL_TESTS:%=--ignore tests/flower/test_%.py)
# Like pip, uv should trust the certificates that this machine trusts.
export UV_SYSTEM_CERTS ?= 1

.PHONY: demo experiments test test-long test-versions fuzz lint types ray-check

demo: $(INSTALLED)
	$(BIN)/flower-ppfl demo $(ARGS)

experiments: $(INSTALLED)
	$(BIN)/python -m experiments $(ARGS)

# The workers already fill the cores, and these libraries' idle threads spin.
test test-long test-versions: export OPENBLAS_NUM_THREADS = 1
test test-long test-versions: export MKL_NUM_THREADS = 1

test: $(TEST_TOOLS)
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

test-long: $(TEST_TOOLS)
	$(BIN)/pytest -n 3 --dist worksteal -m long $(ARGS)

test-versions: $(FLOWERS:%=$(VENV)/flower-%/.installed)
	for venv in $(^D); do \
		$$venv/bin/pytest -n 2 --base-install $(or $(ARGS),$(BASE_TESTS)) || exit; \
	done

fuzz: $(INSTALLED)
	$(BIN)/pip install --quiet --group fuzz
	$(BIN)/python -m tests.protocol.fuzz_wire $(or $(ARGS),-max_total_time=300)

lint: $(INSTALLED) types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy cannot follow the mapping of strategies/ and clients/, so it reads the installed layout.
types: $(INSTALLED)
	tree=$$(mktemp -d) && trap 'rm -rf "$$tree"' EXIT && \
	cp -Rp flower_ppfl "$$tree" && cp -Rp strategies clients "$$tree/flower_ppfl" && cd "$$tree" && \
	$(BIN)/mypy --config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache flower_ppfl

# torch is pinned in CI, and where pip finds that very wheel without an index.
$(INSTALLED): pyproject.toml constraints.txt | ray-check
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=25.1"
	if [ -n "$$CI" ] || $(BIN)/pip install --dry-run --no-index --no-deps -r constraints.txt >/dev/null 2>&1; \
	then pin="-c constraints.txt"; else pin=; fi; \
	$(BIN)/pip install --quiet $$pin -e ".[all]" --group dev
	touch $@

# Where Ray has no wheel, Flower's extra either fails or silently leaves it out. Off the known
# platforms we ask pip, in a scratch environment, so that $(VENV) can still get another Python.
PLATFORM := import platform, sysconfig; print(sysconfig.get_config_var("SOABI"), platform.machine())
HAS_RAY := ^cpython-31[1-4]-(.*-linux-gnu (x86_64|aarch64)|darwin arm64)
ray-check:
ifeq ($(wildcard $(INSTALLED)),)
	@$(PYTHON) -c '$(PLATFORM)' | grep -Eq '$(HAS_RAY)' && exit; \
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && $(PYTHON) -m venv "$$scratch" && \
	"$$scratch/bin/pip" install --dry-run --only-binary ray "flwr[simulation]>=1.42" | \
	grep -q '^Would install.* ray-[0-9]' || { \
		echo "Nothing was installed: pip found no Flower with Ray for $$($(PYTHON) -V) on $$(uname -sm)."; \
		echo "The demo and the tests need Ray, which has wheels for Python 3.11 to 3.14 on Linux and"; \
		echo "Apple silicon. Choose one as in: make demo PYTHON=python3.13"; \
		echo "The library itself needs no Ray: pip install ."; \
		exit 1; \
	} >&2
endif

# A base install beside one Flower. The oldest also gets the lowest version that we allow of each
# other dependency. uv comes with the newest Flower.
$(VENV)/flower-1.23/.installed: RESOLUTION := --resolution lowest-direct
$(VENV)/flower-%/.installed: pyproject.toml | $(INSTALLED)
	$(BIN)/uv venv --quiet --clear --python $(PYTHON) $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) $(RESOLUTION) -e . "flwr==$*.*"
	$(BIN)/uv pip install --quiet --python $(@D) --group test
	touch $@

# The Solidity compiler, OpenZeppelin and Anvil.
contracts/node_modules: contracts/package-lock.json
	npm ci --prefix contracts
	touch $@
