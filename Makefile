# Every target first installs what it lacks; docs/install.md has the details.

# No target selects a package, so that they all share one build of each dependency. Only
# the published models need the examples' default features, which download and tokenize.
LIGHT := --no-default-features
MODEL_TESTS := $(basename $(notdir $(wildcard examples/tests/*)))
BENCHES := $(basename $(notdir $(wildcard benches/src/bin/*)))

# libtorch's MPS back end crashes if two threads use it.
ifeq ($(shell uname),Darwin)
export RUST_TEST_THREADS := 1
endif

.PHONY: demo test test-cuda-sim test-torchrun test-models test-downstream test-oldest bench doctor lint memcheck
.PHONY: cuda-bundle cuda-rehearsal
.NOTPARALLEL:

demo doctor:
	@scripts/configure >/dev/null
	cargo run $(LIGHT) --example $@

test:
	@scripts/configure --python >/dev/null
	cargo test $(LIGHT)

# The simulator's proofs, then the tests that use devices, GPT-2 and small Llamas, on three simulated cards.
SIMULATED := tests/simulated-cuda/run
DEVICE_TESTS := $(filter-out setup downstream,$(notdir $(wildcard tests/tests/*)))
test-cuda-sim:
	@scripts/configure --python >/dev/null
	$(SIMULATED) "$$(tests/simulated-cuda/build)/proofs"
	$(SIMULATED) cargo test $(LIGHT) $(addprefix --test ,$(DEVICE_TESTS))
	$(SIMULATED) cargo test --test gpt2 cards::
	$(SIMULATED) cargo test --test llama small_

# The example's own test, which asserts its accuracy, as two ranks on loopback.
test-torchrun:
	cargo test $(LIGHT) --example data_parallel --no-run
	python=$$(scripts/configure --python) && "$$python" -m torch.distributed.run --nproc-per-node=2 \
		--master-addr=127.0.0.1 --local-addr=127.0.0.1 --no-python cargo test $(LIGHT) --example data_parallel

test-models:
	@scripts/configure --tools >/dev/null
	cargo test $(addprefix --test ,$(MODEL_TESTS))

test-downstream:
	@scripts/configure --python >/dev/null
	cargo test $(LIGHT) --test downstream

test-oldest:
	scripts/oldest cargo test $(LIGHT) --workspace --exclude typetorch-ui-tests
	scripts/oldest sh -c '$(SIMULATED) "$$(tests/simulated-cuda/build)/proofs"'
	scripts/oldest $(SIMULATED) cargo test $(LIGHT) --test cuda

bench:
	@scripts/configure --tools >/dev/null
	set -e; for bench in $(BENCHES); do cargo run $(LIGHT) --release --bin $$bench; done

lint:
	cargo fmt --check
	cargo clippy --all-targets --features typetorch/doc-only -- --deny warnings
	cargo clippy $(addprefix --test ,downstream $(MODEL_TESTS)) --features typetorch/doc-only -- --deny warnings
	RUSTDOCFLAGS='--deny warnings' cargo doc --no-deps --package typetorch --features doc-only,indexmap,smallvec
	python=$$(scripts/configure --tools) && "$$python" -m ruff check && \
		"$$python" -m ruff format --check && "$$python" -m mypy

# The bridge and the transfer engine. libtorch's empty `std::optional`s look uninitialised to
# valgrind, and tests that measure the process's memory mean nothing under it.
VALGRIND := valgrind -q --error-exitcode=1 --undef-value-errors=no --num-callers=40 --suppressions=$(CURDIR)/scripts/valgrind.supp \
	--leak-check=full --show-leak-kinds=definite --errors-for-leak-kinds=definite
memcheck:
	@scripts/configure --python >/dev/null
	OMP_WAIT_POLICY=passive cargo --config "target.'cfg(unix)'.runner = '$(VALGRIND)'" test $(LIGHT) --no-fail-fast \
		--lib --test moves --test parallel --test plans --test stages --test trees -- --skip memory:: --skip ranks:: --skip every_ --skip gpt2

cuda-bundle:
	scripts/cuda-bundle

# The bundle's whole run, on one simulated card.
cuda-rehearsal: cuda-bundle
	SIM_CUDA_DEVICES=1 SIM_CUDA_BYTES=0x200000000 scripts/oldest $(SIMULATED) \
		"$(CURDIR)/target/cuda-bundle/run" --report "$(CURDIR)/target/cuda-report.txt"
