PYTHON ?= python3
BIN := .venv/bin
DEVICE ?= $(if $(wildcard /dev/nvidiactl /dev/dxg /proc/driver/nvidia),cuda,cpu)
UV := build/uv/bin/uv
# Unlike pip, uv must be told to compile, or every start does.
INSTALL_OPTIONS := --compile-bytecode --python $(BIN)/python
INSTALL = $(if $(filter cpu,$(DEVICE)),UV=$(UV) deploy/install-cpu.sh,$(UV) pip install) $(INSTALL_OPTIONS)
VENV := .venv/created-for-$(DEVICE)
APT = $(if $(filter 0,$(shell id -u)),,sudo) env DEBIAN_FRONTEND=noninteractive apt-get
install_package = { $(APT) update -qq && $(APT) install -qqy --no-install-recommends $(1); } || \
	{ echo "The tests need $(1) on PATH, and apt-get could not install it. Install it and try again." >&2; exit 1; }

.PHONY: demo test install browser compiler

demo: .venv/installed-demo
	$(BIN)/nextpick demo $(ARGS)

test: .venv/installed-dev browser compiler
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

install: .venv/installed-all

# The dashboard's tests drive Chromium and Firefox.
browser:
	@command -v chromium >/dev/null || $(call install_package,chromium)
	@command -v firefox-esr >/dev/null || command -v firefox >/dev/null || $(call install_package,firefox-esr)

# The tests build mock CUDA libraries.
compiler:
	@command -v cc >/dev/null || $(call install_package,gcc libc6-dev)

# uv, because pip takes many minutes over torch. It also finds or fetches the Python of .python-version.
$(VENV): pyproject.toml .python-version
	$(PYTHON) -m venv --clear build/uv
	build/uv/bin/pip install --quiet uv
	$(UV) venv --clear --seed .venv
	touch $@

# Each installation includes the one before it, and marks that one as done.
.venv/installed-demo: $(VENV)
	$(INSTALL) --editable ".[worker,train,broker]"
	touch $@

.venv/installed-all: $(VENV)
	$(INSTALL) --editable ".[all]"
	touch .venv/installed-demo $@

# The tests read ONNX Runtime's CUDA provider on any host. Its two wheels overwrite each other.
.venv/installed-dev: $(VENV)
	$(UV) pip uninstall --quiet --python $(BIN)/python onnxruntime
	$(UV) pip install $(INSTALL_OPTIONS) --editable ".[dev]"
	touch .venv/installed-demo .venv/installed-all $@
