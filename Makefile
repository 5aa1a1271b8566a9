# Each target sets up what it needs, under .nox/ and build/. ARGS goes to pytest or the script.
.PHONY: test quick demo demo-transducer docs bench bench-docs bench-steps bench-scale bench-toolkits \
        fuzz wheels test-arm test-windows test-toolkits test-oldest-torch test-install clean

# The longest come first, as they run JOBS at a time.
CHECKS = tests-torch check-sanitize tests-numpy tests-tensorflow tests-jax tests-mindspore \
         tests-mxnet tests-paddle check-lint check-docs
JOBS = 2

# The checks' environments take 22 GB together, and CI has no use for one that has passed.
discard = $(if $(CI),rm -rf .nox/$1)

test:
	ci/nox --sessions build
	$(MAKE) --jobs=$(JOBS) --keep-going --output-sync --no-print-directory $(CHECKS)

tests-%:
	ci/nox --sessions "tests($*)" -- $(ARGS)
	$(call discard,tests-$*)

check-%:
	ci/nox --sessions $*
	$(call discard,$*)

quick:
	ci/nox --sessions build "tests(numpy)" -- $(ARGS)

demo:
	ci/nox --sessions build demo -- $(ARGS)

demo-transducer:
	ci/nox --sessions build demo_transducer -- $(ARGS)

docs:
	ci/nox --sessions docs -- $(ARGS)

bench:
	ci/nox --sessions build bench -- $(ARGS)

bench-docs:
	rm -rf build/benchmarks
	ci/nox --sessions build bench bench_steps bench_scale bench_toolkits report

bench-steps:
	ci/nox --sessions build bench_steps -- $(ARGS)

bench-scale:
	ci/nox --sessions build bench_scale -- $(ARGS)

bench-toolkits:
	ci/nox --sessions build bench_toolkits -- $(ARGS)

fuzz:
	ci/nox --sessions fuzz -- $(ARGS)

test-toolkits:
	ci/nox --sessions build toolkits -- $(ARGS)

test-oldest-torch:
	ci/nox --sessions build oldest_torch -- $(ARGS)

test-arm:
	ci/nox --sessions arm

test-windows:
	ci/nox --sessions wheels -- windows
	ci/nox --sessions windows -- $(ARGS)

wheels:
	ci/nox --sessions wheels -- $(ARGS)

test-install: check-compilers
	ci/nox --sessions wheels -- linux-x86_64
	ci/installs

clean:
	rm -rf .nox build
