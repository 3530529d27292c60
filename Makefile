# `make demo` and `make test` fetch what they need. After either, plain cargo works too.

TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)
EVERYTHING := --workspace --all-features
LOOM_CARGO := RUSTFLAGS="$(RUSTFLAGS) --cfg loom" cargo
LOOM_CRATE := -p multirail-loom-tests --target-dir "$(TARGET_DIR)/loom"
# A Python that has PyTorch, for the GPU test.
PYTHON ?= python3

.PHONY: help demo test build lint test-rust doc loom test-gpu deps deps-lint
# Cargo uses every core by itself.
.NOTPARALLEL:

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-10s %s\n", $$1, $$2 }' Makefile

demo: build ## Run the benchmark over four rails on loopback
	FI_PROVIDER=tcp FI_TCP_IFACE=lo OFI_NCCL_FORCE_NUM_RAILS=4 "$(TARGET_DIR)/release/multirail" bench

test: lint test-rust doc loom test-gpu ## Run every check below

build: deps ## Build the plugin and the multirail command, in target/release
	cargo build --release -p multirail-ffi -p multirail-cli

lint: deps deps-lint ## Check format, lints and types, in Rust and Python
	cargo fmt --all --check
	cargo clippy $(EVERYTHING) --all-targets -- -D warnings
	$(LOOM_CARGO) clippy $(LOOM_CRATE) --all-targets -- -D warnings
	scripts/lint-python

# `cargo test` alone does not put the plugin beside the command.
test-rust: deps ## Run the unit, integration and doc tests
	cargo build $(EVERYTHING)
	cargo test $(EVERYTHING)

doc: deps ## Build the API documentation, in target/doc
	RUSTDOCFLAGS="$(RUSTDOCFLAGS) -D warnings" cargo doc $(EVERYTHING) --no-deps

loom: ## Model-check the concurrent structures
	$(LOOM_CARGO) test $(LOOM_CRATE) --release -- --nocapture

test-gpu: deps ## Run real NCCL through the plugin, if there is PyTorch and a GPU
	cargo build $(EVERYTHING)
	@if command -v "$(PYTHON)" >/dev/null; \
	then "$(PYTHON)" tests/gpu/real_nccl.py "$(TARGET_DIR)/debug/libnccl_net_multirail.so"; \
	else echo "SKIPPED the real-NCCL test: there is no $(PYTHON)"; fi

deps: ## Find or install libfabric, hwloc and libclang, and tell cargo where they are
	@scripts/deps build

deps-lint:
	@scripts/deps lint
