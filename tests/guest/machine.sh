#!/usr/bin/env bash
# Source it to install the emulator, and to unpack Debian's kernel into target/guest.
.ci/install qemu-system-x86

if [[ ! -f target/guest/overlay.ko ]]; then
    .ci/install --refresh
    mkdir -p target/guest
    (
        cd target/guest || exit
        apt-get download -q "$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends: linux-image/ { print $2; exit }')"
        dpkg-deb --extract linux-image-*.deb kernel
        mv kernel/boot/vmlinuz-* vmlinuz
        find kernel -name 'overlay.ko*' -exec mv {} overlay.ko ';'
        rm -r kernel linux-image-*.deb
    )
fi
