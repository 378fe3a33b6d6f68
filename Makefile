# make demo [ENGINE=estimator]   train on handwritten digits
# make check                     lint, types, and the tests that train nothing
# make test                      lint, types, and all tests on both TensorFlow lines
# make bench [ARGS=...]          benchmarks beside timm, torchvision and scikit-learn

ENGINE ?= native
# TensorFlow 2.15, the last with tf.estimator, needs Python 3.11 or 3.10.
OLD_PYTHON ?= $(shell for p in python3.11 python3.10 python3; do \
	$$p -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 10), (3, 11)])' 2>/dev/null \
	&& echo $$p && break; done)
PYTHON ?= python3
VENV_native := .venv
VENV_estimator := .venv-estimator

# Most of an installation's time would go into compiling modules that are never imported, so they
# are compiled on first use.
PIP_INSTALL := bin/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

# $(call install,PYTHON,FOLDER,PINS,EXTRAS). The pins are those of Python 3.11; any other Python
# gets the newest versions that setup.py allows. The checkout itself is never installed.
define install
	$(1) -m venv $(2)
	if $(2)/bin/python -c 'import sys; sys.exit(sys.version_info[:2] != (3, 11))'; \
	then $(2)/$(PIP_INSTALL) --no-deps -r $(3); \
	else $(2)/$(PIP_INSTALL) ".[$(4)]" && $(2)/bin/pip uninstall --quiet -y polytag; fi
	touch $(2)/installed
endef

.PHONY: demo check test test-quick test-native test-estimator lint types bench
demo: $(VENV_$(ENGINE))/installed
	$(if $(VENV_$(ENGINE)),,$(error ENGINE must be native or estimator))
	$(VENV_$(ENGINE))/bin/python -m tools.demo --engine=$(ENGINE)

.venv/installed: requirements/native.txt setup.py
	$(call install,$(PYTHON),.venv,$<,dev)

.venv-estimator/installed: requirements/estimator.txt setup.py
	$(if $(OLD_PYTHON),,$(error tf.estimator needs Python 3.11 or 3.10; set OLD_PYTHON))
	$(call install,$(OLD_PYTHON),.venv-estimator,$<,estimator$(COMMA)dev)
COMMA := ,

.venv-peers/installed: requirements/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/$(PIP_INSTALL) -r $<
	touch $@

# The S3 server of the tests and benchmarks. A `minio` on the PATH does as well.
MINIO := $(if $(shell command -v minio),,$(if $(shell command -v micromamba),.venv-minio/installed))
.venv-minio/installed:
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-minio --channel conda-forge minio-server
	touch $@

# ONNX Runtime Web, for the test of examples/browser.
WEB := $(if $(shell command -v npm),examples/browser/node_modules/installed)
examples/browser/node_modules/installed: examples/browser/package.json
	npm install --prefix examples/browser --silent --no-package-lock --ignore-scripts --no-audit
	touch $@

lint: .venv/installed types
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .

# mypy names a package after its folder, so it sees the checkout through a link named polytag.
types: .venv/installed
	root=$$PWD && view=$$(mktemp -d) && trap 'rm "$$view/polytag" && rmdir "$$view"' EXIT && \
	ln -s "$$root" "$$view/polytag" && cd "$$view" && "$$root/.venv/bin/python" -m mypy \
		--config-file polytag/pyproject.toml --cache-dir polytag/.mypy_cache polytag

check: .venv/installed
	$(MAKE) -j 2 --output-sync lint test-quick

test-quick: .venv/installed
	.venv/bin/python -m pytest -q -n 2 --dist worksteal -m 'not slow'

test:
	$(MAKE) -j 3 --output-sync test-native test-estimator lint

# The tests' networks are too small to share out, and idle threads spin on cores that others need.
test-quick test-native test-estimator: export OMP_NUM_THREADS := 1
test-quick test-native test-estimator: export TF_NUM_INTRAOP_THREADS := 1

# Many tests wait for other processes, so the two lines run side by side to fill the cores.
test-native: .venv/installed $(MINIO) $(WEB)
	.venv/bin/python -m pytest -q -n 2 --dist worksteal

test-estimator: $(MINIO) $(if $(OLD_PYTHON),.venv-estimator/installed)
ifneq ($(OLD_PYTHON),)
	.venv-estimator/bin/python -m pytest -q -m engines $$(grep -rl --include='test_*.py' mark.engines tests)
else
	@echo "NOT TESTED: the estimator engine, which needs Python 3.11 or 3.10"; test -z "$$CI"
endif

bench: .venv/installed $(MINIO) .venv-peers/installed $(if $(OLD_PYTHON),.venv-estimator/installed)
	.venv/bin/python -m benchmarks.run $(ARGS)
