# Builds both servers against an installed Arachne: make PKG_CONFIG_PATH=PREFIX/lib/pkgconfig
export PKG_CONFIG_PATH
HERE := $(dir $(lastword $(MAKEFILE_LIST)))
CFLAGS ?= -O2 -Wall -Wextra

all: thread_per_connection libevent_server

thread_per_connection: PACKAGES = arachne
libevent_server: PACKAGES = arachne libevent libevent_pthreads

%: $(HERE)%.c $(HERE)common.h
	$(CC) $(CFLAGS) -o $@ $< $(shell PKG_CONFIG_PATH='$(PKG_CONFIG_PATH)' pkg-config --cflags --libs $(PACKAGES)) \
		-Wl,-rpath,$(shell PKG_CONFIG_PATH='$(PKG_CONFIG_PATH)' pkg-config --variable=libdir arachne)

# Make's own rule would leave out the libraries.
.SUFFIXES:
.PHONY: all
