# `make demo` and `make test` fetch what they need. After either, plain cargo works too.

TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)
EVERYTHING := --workspace --all-features
# LTO would take longer than it saves.
LOOM_CARGO := RUSTFLAGS="$(RUSTFLAGS) --cfg loom" CARGO_PROFILE_RELEASE_LTO=off cargo
LOOM_CRATE := -p multirail-loom-tests --target-dir "$(TARGET_DIR)/loom"
# Aborting is set here and not in a profile, because the plugin must unwind.
NO_STD_CRATE := -p multirail-no-std-test --target-dir "$(TARGET_DIR)/no-std" --config 'profile.dev.panic="abort"'
# Cargo skips LTO for a library that is also an rlib, as the command needs this one to be. Both builds
# would write the same file, so this one has a folder of its own.
LTO_CRATE := -p multirail-ffi --crate-type cdylib --target-dir "$(TARGET_DIR)/lto"
PLUGIN := libnccl_net_multirail.so
C_LIBRARY := libmultirail_c.so
# A Python that has PyTorch, for the GPU test and benchmark.
PYTHON ?= python3
OTHER_NAME ?= $(notdir $(OTHER))
CHART ?= $(TARGET_DIR)/bench.svg
FUZZ_SECONDS ?= 60
FUZZ_TARGETS ?= $(basename $(notdir $(wildcard testing/fuzz/targets/*.rs)))

.PHONY: help soak demo demo-p5 build command plugin install uninstall dist qualify bench bench-core bench-idle bench-tuner bench-gpu loom-mutants fuzz endurance deps deps-lint
.PHONY: check test lint test-rust instructions examples test-c test-no-std package test-install doc loom test-gpu
.PHONY: wheel bench-python test-python test-python-git deps-python
# Cargo uses every core by itself.
.NOTPARALLEL:

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-13s %s\n", $$1, $$2 }' Makefile

demo: command ## Run the benchmark over four rails on loopback
	FI_PROVIDER=tcp FI_TCP_IFACE=lo OFI_NCCL_FORCE_NUM_RAILS=4 "$(TARGET_DIR)/release/multirail" bench

demo-p5: command ## Run the benchmark over a simulated p5's EFA, whose speed says nothing of the real one's
	cargo build --release -p multirail-efa-sim
	folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && \
	cp "$(TARGET_DIR)/release/libefa_sim.so" "$$folder/libefa-fi.so" && \
	FI_PROVIDER=efa FI_PROVIDER_PATH="@$$folder" EFA_SIM_DIR="$$folder" \
	HWLOC_XMLFILE=runtime/tests/topologies/p5.48xl-topo.xml "$(TARGET_DIR)/release/multirail" bench

# The C library shares the plugin's folder, as it has the same dependencies and LTO.
build: command ## Build the plugin, the multirail command and the C library, in target/release
	cargo build --release -p multirail-c --target-dir "$(TARGET_DIR)/lto"
	install -D "$(TARGET_DIR)/lto/release/$(C_LIBRARY)" "$(TARGET_DIR)/release/$(C_LIBRARY)"

command: plugin ## Build the plugin and the command alone
	cargo build --release -p multirail-cli

plugin: deps ## Build the plugin alone
	cargo rustc --release $(LTO_CRATE)
	install -D "$(TARGET_DIR)/lto/release/$(PLUGIN)" "$(TARGET_DIR)/release/$(PLUGIN)"

# Under sudo, cargo would be missing, or would leave root's files in the checkout.
install: $(if $(SUDO_USER),,build) ## Install under PREFIX, /usr/local by default; takes a DESTDIR
	@scripts/install add "$(TARGET_DIR)/release"

uninstall: ## Remove what was installed under PREFIX
	scripts/install remove

dist: build ## Make a tarball, a .deb and an RPM, in target/dist; takes the packages' MAINTAINER
	@scripts/dist "$(TARGET_DIR)/release" "$(TARGET_DIR)/dist"

wheel: deps deps-python ## Make the Python wheel, in target/dist
	@scripts/wheel "$(TARGET_DIR)/dist" --release

test-python-git: deps-python ## Install the Python package from a git URL, and run its example; takes PIP_FLAGS
	scripts/check-python git $(PIP_FLAGS)

qualify: deps ## On a host with EFA: run the conformance tests on its NICs and GPUs, then real NCCL
	MAKE="$(MAKE)" scripts/qualify --release

bench: plugin ## Time the plugin, beside OTHER=/path/to/plugin.so if given; takes FIGURES, RUNS, OTHER_NAME and CHART
	cargo build --release -p multirail-plugin-bench -p multirail-efa-sim
	@"$(TARGET_DIR)/release/plugin-bench" compare $(FIGURES) $(if $(RUNS),--runs $(RUNS)) \
	$(if $(OTHER),--other "$(OTHER)" --other-name "$(OTHER_NAME)" --chart "$(CHART)")
	$(if $(FIGURES),,$(MAKE) bench-python)

bench-python: deps deps-python ## Time lists of pages from Python, beside Mooncake's and NIXL's wheels; takes RUNS
	cargo build --release -p multirail-efa-sim
	wheel=$$(scripts/wheel "$(TARGET_DIR)/dist" --release) && \
	scripts/bench-python "$$wheel" "$(TARGET_DIR)/release" $(if $(RUNS),--runs $(RUNS))

bench-core: ## Time the core's structures and scheduler beside their rivals; FILTER=freelist picks some
	cargo bench -p multirail-benches -- $(FILTER)

bench-idle: deps ## Measure the CPU time of the async API while it waits, and how soon it wakes
	cargo bench -p multirail --bench idle

bench-tuner: deps ## Time the tuner's answer with a table of 1,000 rows
	cargo bench -p multirail-ffi --bench tuner

bench-gpu: plugin ## Time real NCCL on one GPU, beside its own sockets and OTHER if given; takes RUNS and OTHER_NAME
	"$(PYTHON)" benches/gpu/collectives.py multirail="$(TARGET_DIR)/release/$(PLUGIN)" \
	$(if $(OTHER),"$(OTHER_NAME)=$(OTHER)") $(if $(RUNS),--runs $(RUNS))

loom-mutants: ## Weaken each memory ordering in turn, and name the model that notices; takes a FILTER
	scripts/loom-mutants $(FILTER)

# RUSTC_BOOTSTRAP lets a stable compiler use AddressSanitizer.
fuzz: deps ## Fuzz each parser of peer input for FUZZ_SECONDS; needs cargo-fuzz and a C++ compiler
	@cargo fuzz --version 2>/dev/null || { echo "Run: cargo install cargo-fuzz"; exit 1; }
	for target in $(FUZZ_TARGETS); do \
	RUSTC_BOOTSTRAP=1 CARGO_PROFILE_RELEASE_LTO=off cargo fuzz run --fuzz-dir testing/fuzz --target-dir "$(TARGET_DIR)/fuzz" $$target -- \
	-max_total_time=$(FUZZ_SECONDS) -max_len=4096 -len_control=0 -print_final_stats=1 || exit; done

endurance: deps ## Check for leaks over 100,000 connections, 100 init cycles and 10 million messages
	report=$$(mktemp) && trap 'cat "$$report"; rm "$$report"' EXIT && \
	MULTIRAIL_ENDURANCE_REPORT=$$report CARGO_PROFILE_RELEASE_LTO=off \
	cargo test --release --target-dir "$(TARGET_DIR)/endurance" -p multirail-ffi --test plugin endurance::

soak: ## Run 100,000 seeds of the simulation that mixes every fault; SEEDS=FROM..TO picks others
	MULTIRAIL_SEEDS=$(or $(SEEDS),0..100000) cargo test -p multirail-core --features sim --profile soak --test rdma any_mix_of_faults

# It builds what `test` does, so neither undoes the other's work.
check: deps ## Run the Rust lints and the fast tests, in about two minutes
	cargo fmt --all --check
	cargo clippy $(EVERYTHING) --all-targets -- -D warnings
	cargo test $(EVERYTHING) --lib --test core --test fabric --test rdma -- --skip simulation:: --skip random_

test: lint test-rust instructions examples test-c test-no-std package test-install test-python doc loom test-gpu ## Run every check below

lint: deps deps-lint ## Check format, lints and types, in Rust and Python
	cargo fmt --all --check
	cargo clippy $(EVERYTHING) --all-targets -- -D warnings
	$(LOOM_CARGO) clippy $(LOOM_CRATE) --all-targets -- -D warnings
	cargo clippy $(NO_STD_CRATE) -- -D warnings
	scripts/lint-python

# `cargo test` alone does not put the plugin beside the command.
test-rust: deps ## Run the unit, integration and doc tests
	cargo build $(EVERYTHING)
	cargo test $(EVERYTHING)

# Only the plugin is counted, so the rest need not be built for release.
instructions: plugin ## Hold the instructions per message to their budget; REWRITE=1 writes it anew
	@scripts/deps valgrind
	cargo build $(EVERYTHING)
	PATH="$$PATH:$(CURDIR)/.deps/valgrind/bin" "$(TARGET_DIR)/debug/plugin-bench" instructions \
	"$(TARGET_DIR)/release/$(PLUGIN)" benches/plugin/instructions.json $(if $(REWRITE),--rewrite)

examples: deps ## Run every example
	cargo build $(EVERYTHING)
	scripts/run-examples

test-c: deps ## Build the C example and the C API's tests through pkg-config, and run them
	cargo build $(EVERYTHING)
	scripts/check-c "$(TARGET_DIR)/debug"

test-no-std: ## Link the core into a static library without std, and run it from C
	cargo rustc $(NO_STD_CRATE) --config profile.dev.lto=true --crate-type staticlib
	$(CC) -Wall -Wextra -Werror -o "$(TARGET_DIR)/no-std/main" testing/no-std/main.c "$(TARGET_DIR)/no-std/debug/libmultirail_no_std_test.a"
	"$(TARGET_DIR)/no-std/main"

package: deps ## Build each library from its package, and from a git URL as another project would
	scripts/check-packages

test-install: deps deps-python ## Install in each way, and run the benchmark where the checkout cannot be seen
	cargo build $(EVERYTHING)
	scripts/check-install "$(TARGET_DIR)/debug"

test-python: deps deps-python ## Install the Python wheel in a new environment, and run its tests and its example
	cargo build $(EVERYTHING)
	scripts/check-python wheel "$(TARGET_DIR)/debug"

doc: deps ## Build the API documentation, in target/doc
	RUSTDOCFLAGS="$(RUSTDOCFLAGS) -D warnings" cargo doc $(EVERYTHING) --no-deps

loom: ## Model-check the structures and the protocol
	$(LOOM_CARGO) test $(LOOM_CRATE) --release --tests -- --nocapture

test-gpu: deps deps-python ## Run real NCCL and PyTorch's tensors through multirail, if there is PyTorch and a GPU
	cargo build $(EVERYTHING)
	@"$(or $(shell command -v "$(PYTHON)"),.deps/python/bin/python)" testing/gpu/real_nccl.py "$(TARGET_DIR)/debug/$(PLUGIN)" \
	--wheel "$$(CARGO=$(CURDIR)/bindings/python/tests/cargo scripts/wheel "$(TARGET_DIR)/debug" --profile dev)"

deps: ## Find or install libfabric, hwloc and libclang, and tell cargo where they are
	@scripts/deps build

deps-lint:
	@scripts/deps lint

deps-python:
	@PYTHON="$(PYTHON)" scripts/deps python
