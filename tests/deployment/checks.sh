#!/bin/bash
# What the scripts that run on the emulated machine share.
grep -q arachne_guest= /proc/cmdline || { echo "run this with tests/deployment/run" >&2; exit 1; }
set -euo pipefail
trap '(($? == 0)) || journalctl --no-pager --no-hostname -n 40' EXIT
printf '\nbooted\n'

# Takes a description, and a command that must come to succeed.
await() {
    local deadline=$((SECONDS + 200))
    until "${@:2}" &>/test/last; do
        ((SECONDS < deadline)) || { echo "FAILED: $1: $(</test/last)"; exit 1; }
        sleep 1
    done
    echo "ok ($SECONDS s): $1"
}

# Takes a process's name. Prints the CPUs of each of its boosted threads, with no repeats.
boosted_on() {
    local thread
    ps -L -p "$(pgrep -x "$1")" -o tid=,cls= | awk '$2 == "RR" { print $1 }' | while read -r thread; do
        taskset -cp "$thread" | awk '{ print $NF }'
    done | sort -u | xargs
}

# Takes a process's name. Its threads must be boosted on just the CPUs that the daemon says it has, and on
# this many.
holds() {
    local granted
    granted=$(status | jq -r --arg name "$1" '.clients[] | select(.name == $name) | .cpus | join(" ")')
    echo "granted '$granted', and boosted on '$(boosted_on "$1")'"
    pgrep -x "$1" && [[ $(wc -w <<<"$granted") == "$2" && $(boosted_on "$1") == "$granted" ]]
}

memcached_answers() {
    local reply
    exec 3<>/dev/tcp/127.0.0.1/11211 && printf 'version\r\n' >&3 && read -r reply <&3 && [[ $reply == VERSION* ]]
}

# Whether every process outside the kernel may use all three CPUs, in the usual class.
all_are_free() {
    local pid
    for pid in $(ps --ppid 2 -p 2 --deselect -o pid=); do
        if ps -L -p "$pid" -o cls= | grep -v TS || grep -hs Cpus_allowed_list "/proc/$pid"/task/*/status | grep -v 0-2; then
            ps -p "$pid"
            return 1
        fi
    done
}
