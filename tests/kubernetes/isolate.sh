#!/bin/sh
# Usage: isolate.sh COMMAND... Runs the command as root on a machine of its own: in new namespaces and
# new cgroups, with no route out. It can change no file and no setting of the real machine, and all
# that it made goes when it ends.
set -eu
PATH=$PATH:/usr/sbin:/sbin
hierarchies=$(awk -F: '$2 { sub("name=", "", $2); print $2 }' /proc/self/cgroup)

own_cgroup() {
    echo "/sys/fs/cgroup/$1$(grep -E "^[0-9]+:(name=)?$1:" /proc/self/cgroup | cut -d: -f3)"
}

outside() {
    if [ "$(id -u)" != 0 ] || [ ! -e /sys/fs/cgroup/memory/memory.limit_in_bytes ]; then
        echo "$0 needs root, and cgroup v1" >&2
        exit 1
    fi
    SCRATCH=$(mktemp -d --tmpdir weighthost-node.XXXXXX)
    name=${SCRATCH##*/} GROUPS_MADE=
    trap 'rm -rf --one-file-system "$SCRATCH"; [ -z "$GROUPS_MADE" ] || find $GROUPS_MADE -depth -type d -delete' EXIT
    trap 'exit 1' INT TERM HUP
    # Below this process's own cgroups, so that their limits still hold.
    for each in $hierarchies; do
        mkdir "$(own_cgroup "$each")/$name"
        GROUPS_MADE="$GROUPS_MADE $(own_cgroup "$each")/$name"
    done
    for file in cpuset.cpus cpuset.mems; do
        cat "$(own_cgroup cpuset)/$file" > "$(own_cgroup cpuset)/$name/$file"
    done
    echo 4G > "$(own_cgroup memory)/$name/memory.limit_in_bytes"
    export SCRATCH GROUPS_MADE
    sh -c 'for each in $GROUPS_MADE; do echo $$ > "$each/cgroup.procs" || exit; done; exec "$@"' - \
        unshare --mount --net --pid --cgroup --ipc --uts --fork --kill-child --mount-proc "$0" "$@"
}

inside() {
    mount -t tmpfs tmpfs /run
    mount -t tmpfs tmpfs /dev/shm
    mount --bind /dev/null /dev/kmsg

    mkdir /run/cgroup
    mount -t tmpfs tmpfs /run/cgroup
    for each in $GROUPS_MADE; do
        hierarchy=$(echo "$each" | cut -d/ -f5)
        mkdir "/run/cgroup/$hierarchy"
        mount --bind "$each" "/run/cgroup/$hierarchy"
    done
    umount -R /sys
    mount -t sysfs -o ro sysfs /sys
    mount --move /run/cgroup /sys/fs/cgroup

    # Only the settings under net belong to a namespace. A kubelet would change these others for the
    # whole machine, so it is shown the values that it wants.
    mount --bind /proc/sys/net /proc/sys/net
    mount --rbind /proc/sys /proc/sys
    mount -o remount,bind,ro /proc/sys
    for each in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        file=$(mktemp -p /run)
        echo "${each#*=}" > "$file"
        mount --bind "$file" "/proc/sys/${each%=*}"
    done

    for each in lib log tmp; do
        mkdir "$SCRATCH/$each"
        mount --bind "$SCRATCH/$each" "/var/$each"
    done
    findmnt --list --noheadings --real --output TARGET | grep -vE '^/var/(lib|log|tmp)$' |
        xargs -d '\n' -n 1 mount -o remount,bind,ro
    mount --make-rshared /

    hostname node
    ip link set lo up
    # This shell stays, as the process that reaps orphans. The kernel ends all others with it.
    env -i PATH="$PATH" HOME=/var/tmp TMPDIR=/var/tmp CI=1 "$@"
}

if [ $$ = 1 ]; then inside "$@"; else outside "$@"; fi
