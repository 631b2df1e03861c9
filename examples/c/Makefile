# Builds the examples against an installed Arachne: make PKG_CONFIG_PATH=PREFIX/lib/pkgconfig
export PKG_CONFIG_PATH
HERE := $(dir $(lastword $(MAKEFILE_LIST)))
CFLAGS ?= -O2 -Wall -Wextra
STEPS = step0_pthreads step1_independent step2_light

all: thread_per_connection libevent_server fan_out $(STEPS)

thread_per_connection fan_out: PACKAGES = arachne
libevent_server: PACKAGES = arachne libevent libevent_pthreads
$(STEPS): PACKAGES = arachne hiredis

LINK = $(shell PKG_CONFIG_PATH='$(PKG_CONFIG_PATH)' pkg-config --cflags --libs $(PACKAGES)) \
	-Wl,-rpath,$(shell PKG_CONFIG_PATH='$(PKG_CONFIG_PATH)' pkg-config --variable=libdir arachne)

%: $(HERE)%.c $(HERE)common.h
	$(CC) $(CFLAGS) -o $@ $< $(LINK)

%: $(HERE)porting/%.c $(HERE)porting/lookup.h
	$(CC) $(CFLAGS) -pthread -o $@ $< $(LINK)

%: $(HERE)%.cc
	$(CXX) $(CFLAGS) -o $@ $< $(LINK)

# Make's own rule would leave out the libraries.
.SUFFIXES:
.PHONY: all
