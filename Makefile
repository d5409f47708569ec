# `make` fills dist/. The other targets are described where they stand.

# PROFILE=dev builds quickly and runs slowly.
PROFILE ?= release
PREFIX  ?= /usr/local
CARGO   ?= cargo
TARGET  := $(or $(CARGO_TARGET_DIR),target)
BUILT   := $(TARGET)$(addprefix /,$(CARGO_BUILD_TARGET))/$(PROFILE:dev=debug)
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
ifneq ($(words $(TARGET)),1)
$(error CARGO_TARGET_DIR has a space, which make cannot handle)
endif

# $(call feature,NAME,HEADERS,PROGRAMS) is NAME if the compiler finds HEADERS, and the shell PROGRAMS.
feature = $(shell { $(foreach program,$(3),command -v $(program) &&) \
    $(CC) $(CPPFLAGS) -E $(addprefix -include ,$(2)) -x c /dev/null; } >/dev/null 2>&1 && echo $(1))
OPTIONAL := verbs efa hwloc
FEATURES ?= $(call feature,verbs,infiniband/verbs.h rdma/rdma_cma.h,clang pkg-config) \
            $(call feature,efa,rdma/fabric.h,clang) \
            $(call feature,hwloc,hwloc.h)

DIST      := dist
LIBRARIES := $(DIST)/lib/ferrule
HEADERS   := $(DIST)/include/ferrule
# Headers that programs written for UCX include beside ucp.h, which holds everything.
ALIASES   := ucp/api/ucp_def.h ucp/api/ucp_compat.h ucp/api/ucp_version.h ucs/type/status.h \
             ucs/type/thread_mode.h ucs/memory/memory_type.h

.PHONY: install uninstall package check-install
.PHONY: all clean deps check check-loom check-abi check-mpi check-rdma check-conda

# libucp holds all the code. The other three only take the place of UCX's, by their sonames.
all:
	@echo "Features on: $(or $(strip $(FEATURES)),none). Off: $(or $(filter-out $(FEATURES),$(OPTIONAL)),none)."
	$(if $(filter-out $(FEATURES),$(OPTIONAL)),@echo "docs/install.md lists what each needs.")
	@mkdir -p $(TARGET)
	$(CARGO) build --locked --profile $(PROFILE) --target-dir $(TARGET) -p ferrule -p ferrule-capi \
	    --features "$(strip $(FEATURES))" --message-format json-render-diagnostics >$(TARGET)/built.json
	@install -D $(BUILT)/ferrule $(DIST)/bin/ferrule
	@install -D $(BUILT)/libferrule_capi.so $(LIBRARIES)/libucp.so.0
	@for name in ucs uct ucm; do \
	    $(CC) $(LDFLAGS) -shared -nostdlib -o $(LIBRARIES)/lib$$name.so.0 \
	        -Wl,-soname,lib$$name.so.0,-z,nodelete,-z,noexecstack,-rpath,'$$ORIGIN',--no-as-needed \
	        $(LIBRARIES)/libucp.so.0 || exit; \
	done
	@for name in ucp ucs uct ucm; do ln -sf lib$$name.so.0 $(LIBRARIES)/lib$$name.so; done
	@install -D -m 644 ucp/capi/include/ucp.h $(HEADERS)/ucp/api/ucp.h
	@mkdir -p $(DIST)/lib/pkgconfig $(sort $(dir $(addprefix $(HEADERS)/,$(ALIASES))))
	@for alias in $(ALIASES); do echo '#include <ucp/api/ucp.h>' >$(HEADERS)/$$alias; done
	@sed 's/@VERSION@/$(VERSION)/' ucp/capi/ferrule.pc.in >$(DIST)/lib/pkgconfig/ferrule.pc
	@install -D -m 644 -t $(DIST)/share/doc/ferrule/examples ucp/capi/examples/*.c
	@install -D -m 644 -t $(DIST)/share/doc/ferrule LICENSE-*
	@ucp/capi/notices <$(TARGET)/built.json >$(DIST)/share/doc/ferrule/NOTICES
	@chmod -R u=rwX,go=rX $(DIST)
	@echo "Ferrule $(VERSION) is in $(DIST)/."

clean:
	$(CARGO) clean
	rm -rf dist

# Copies what `make` built, so that `sudo make install` needs no Rust.
# A folder of the prefix may be a link, as `lib` often is.
install: | dist
	umask 022 && for folder in bin include lib share; do \
	    mkdir -p "$(DESTDIR)$(PREFIX)/$$folder" \
	    && cp -RP --remove-destination dist/$$folder/. "$(DESTDIR)$(PREFIX)/$$folder/" || exit; \
	done

INSTALLED := bin/ferrule include/ferrule lib/ferrule lib/pkgconfig/ferrule.pc share/doc/ferrule
uninstall:
	rm -rf $(foreach path,$(INSTALLED),"$(DESTDIR)$(PREFIX)/$(path)")

dist:
	$(MAKE) all

# A Debian package, in target/deb/.
STAGE := $(TARGET)/deb/debian/ferrule
package: all
	rm -rf $(TARGET)/deb
	$(MAKE) install DESTDIR=$(STAGE) PREFIX=/usr
	mkdir -m 755 $(STAGE)/DEBIAN
	umask 022 && cat LICENSE-MIT LICENSE-APACHE >$(STAGE)/usr/share/doc/ferrule/copyright
	cp ucp/capi/debian.control $(TARGET)/deb/debian/control
	printf 'ferrule ($(VERSION)) unstable; urgency=low\n\n  * Build.\n\n -- %s  %s\n' \
	    'Ferrule <root@localhost>' "$$(date -R)" >$(TARGET)/deb/debian/changelog
	umask 022 && cd $(TARGET)/deb \
	    && dpkg-shlibdeps debian/ferrule/usr/bin/ferrule debian/ferrule/usr/lib/ferrule/libucp.so.0 \
	    && dpkg-gencontrol -Pdebian/ferrule \
	    && dpkg-deb --root-owner-group --build debian/ferrule .

# What the optional features and `make check` need, on Debian.
PACKAGES += build-essential pkg-config dpkg-dev git iproute2 nftables util-linux valgrind cppcheck shellcheck
PACKAGES += clang libclang-dev libibverbs-dev librdmacm-dev libfabric-dev libhwloc-dev
PACKAGES += libucx-dev ucx-utils openmpi-bin libopenmpi-dev mpich libmpich-dev netpipe-openmpi hpcc
PACKAGES += qemu-system-x86 busybox-static cpio kmod xz-utils ibverbs-providers
PACKAGES += slurmd slurmctld slurm-client libfabric-bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
deps:
	$(SUDO) apt-get update
	$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $(PACKAGES)

# The suites that `cargo test --workspace` leaves out. Each loads the machine, so none overlap.
.NOTPARALLEL:
check: check-loom check-fuzz check-abi check-mpi check-docs check-install check-faults check-jobs check-efa check-rdma

# $(call suite,NAME) runs the test target NAME, which needs the feature NAME.
suite = $(CARGO) test -p ferrule-test --features $(1) --test $(1)

check-loom:
	RUSTFLAGS="--cfg ferrule_loom" $(CARGO) test -p ferrule-ucs -p ferrule-uct --lib \
	    --target-dir $(TARGET)/loom loom

# The fuzz targets' checks compile, and so does the library under a user's fuzzer.
.PHONY: check-fuzz
check-fuzz:
	for features in "" __fuzz; do \
	    RUSTFLAGS="--cfg fuzzing" $(CARGO) check -p ferrule-ucp --features "$$features" \
	        --target-dir $(TARGET)/fuzzing || exit; \
	done

check-abi: all
	$(call suite,abi)

check-mpi: all
	$(call suite,mpi) -- --test-threads 1

# Runs the commands in README.md and docs/, and follows the links.
.PHONY: check-docs
check-docs: all
	$(call suite,docs)

check-install: package
	PACKAGE=$$(echo $(abspath $(TARGET))/deb/ferrule_*.deb) $(call suite,install)

# The next four suites share one build that has every transport. They run ucp's examples, and,
# put beside those, its `api` and `faults` tests and some C and MPI programs.
.PHONY: programs check-faults check-jobs check-efa
NETWORKED := -p ferrule-ucs -p ferrule-uct -p ferrule-ucp -p ferrule-test --features verbs,efa,hwloc,jobs,places,rdma
RUNNER    := --config "target.'cfg(all())'.runner="
PROGRAMS  := $(TARGET)/debug/examples
MPI_TESTS := point_to_point collectives datatypes one_sided threads
programs: all
	$(CARGO) build $(NETWORKED) --examples
	for name in api faults; do \
	    $(CARGO) test $(NETWORKED) --test $$name \
	        $(RUNNER)"['sh', '-c', 'cp \$$0 $(abspath $(PROGRAMS))/$$name']" || exit; \
	done
	for name in places/peers abi/memory; do \
	    $(CC) -O1 -g -Wall -Wextra -Werror -o $(PROGRAMS)/$${name#*/} test/tests/$$name.c \
	        $$(pkg-config --cflags --libs $(CURDIR)/dist/lib/pkgconfig/ferrule.pc) || exit; \
	done
	for name in $(addprefix openmpi_,$(MPI_TESTS) ports) $(addprefix mpich_,$(MPI_TESTS)); do \
	    mpicc.$${name%%_*} -O1 -pthread -o $(PROGRAMS)/$$name test/tests/mpi/$${name#*_}.c || exit; \
	done
	oshcc -O1 -o $(PROGRAMS)/shmem test/tests/mpi/shmem.c

# It acts as several users, and so runs as root.
check-faults: programs
	$(CARGO) test $(NETWORKED) --test places $(RUNNER)"'$(SUDO) env'"

check-jobs: programs
	$(CARGO) test $(NETWORKED) --test jobs

check-efa: programs
	$(CARGO) test $(NETWORKED) --lib efa::
	$(CARGO) test $(NETWORKED) --test efa

# The second part runs in an emulated guest that has a Soft-RoCE device.
IN_GUEST := $(CARGO) test $(NETWORKED) --test rdma $(RUNNER)"'$(CURDIR)/test/softroce-vm'" -- --test-threads 1
check-rdma: programs
	$(CARGO) test $(NETWORKED) --lib -- ibverbs nearest_device
	$(IN_GUEST)

# What takes too long for every change, or rests on a provider that is not dependable.
.PHONY: check-long
check-long: programs
	$(call suite,install) -- --ignored
	$(CARGO) test $(NETWORKED) --test efa -- --ignored
	$(IN_GUEST) --ignored
	for transport in rc ud; do \
	    $(CARGO) test -p ferrule-ucp --features verbs --lib simulation::live $(RUNNER)"'$(CURDIR)/test/softroce-vm \
	        env UCX_TLS=$$transport,self UCX_NET_DEVICES=rxe0:1 FERRULE_CONNECT_TIMEOUT=20s SEEDS=0..40'" || exit; \
	done

# conda-forge's Open MPI 5, MPICH 5, libfabric 2, UCX headers and mpi4py. Needs micromamba, mamba or conda.
CONDA      ?= micromamba
CONDA_ENVS ?= $(abspath $(TARGET))/conda
MPI4PY     := 4.1.2
check-conda: programs | $(CONDA_ENVS)/ompi5 $(CONDA_ENVS)/mpich5 $(CONDA_ENVS)/mpi4py
	CONDA_ENVS=$(CONDA_ENVS) $(call suite,conda) -- --test-threads 1
	LIBFABRIC_DIR=$(CONDA_ENVS)/mpich5/lib $(CARGO) test $(NETWORKED) --test efa -- --include-ignored --skip net::

$(CONDA_ENVS)/ompi5:
	$(CONDA) create -y -p $@ -c conda-forge ucx=1.22 openmpi=5 mpi4py=$(MPI4PY) python=3.12 numpy \
	    pip setuptools

$(CONDA_ENVS)/mpich5:
	$(CONDA) create -y -p $@ -c conda-forge mpich=5

# Its tests come only with its source release.
$(CONDA_ENVS)/mpi4py: | $(CONDA_ENVS)/ompi5
	$(CONDA_ENVS)/ompi5/bin/python -m pip download --no-deps --no-binary mpi4py --no-build-isolation \
	    --dest $(CONDA_ENVS) mpi4py==$(MPI4PY)
	tar -xzf $(CONDA_ENVS)/mpi4py-$(MPI4PY).tar.gz -C $(CONDA_ENVS)
	mv $(CONDA_ENVS)/mpi4py-$(MPI4PY) $@

# The tests on an emulated Arm machine, built by the oldest Rust that is supported.
.PHONY: check-arm
OLDEST_RUST := $(shell sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
check-arm: | $(CONDA_ENVS)/rust-$(OLDEST_RUST)
	RUSTC=$|/bin/rustc CARGO_TARGET_DIR=$(abspath $(TARGET))/arm test/on-arm

$(CONDA_ENVS)/rust-%:
	$(CONDA) create -y -p $@ -c conda-forge rust=$* rust-std-aarch64-unknown-linux-gnu=$*

# The linters for what is not Rust.
.PHONY: lint
lint:
	git grep -lE '^#!.*\b(ba)?sh$$' -- ':!*.md' ':!*.rs' | xargs shellcheck
	git ls-files '*.c' | xargs cppcheck --quiet --error-exitcode=1 --inline-suppr --std=c11 \
	    --enable=warning,performance,portability
