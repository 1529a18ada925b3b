#!/bin/sh
# Runs a command in an emulated machine whose kernel serves NFS to itself, since the host's may not.
# The machine has no network card, and sees the host's files read-only. /run/here and /run/there are
# one export, mounted by two clients that share nothing, as two hosts would have it.
#
#   nfs-testbed.sh install FOLDER
#   nfs-testbed.sh run FOLDER NFS_VERSION COMMAND...
set -eu

install() {
    "$(dirname "$0")/install.sh" busybox-static cpio kmod nfs-kernel-server qemu-system-x86
    work=$(mktemp -d)
    trap 'rm -r "$work"' EXIT
    chmod 777 "$work" # apt downloads as a user of its own.
    package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ {print $2}')
    version=${package#linux-image-}
    (cd "$work" && apt-get download -qq "$package" && dpkg-deb -x ./*.deb kernel)
    depmod -b "$work/kernel" "$version"
    mkdir -p "$1" "$work/initrd/host"
    cp "$work/kernel/boot/vmlinuz-$version" "$1/kernel"
    cp /bin/busybox "$work/initrd"
    modprobe -d "$work/kernel" -S "$version" --show-depends -a virtio_pci 9pnet_virtio 9p veth nfsd nfsv3 nfsv4 |
        awk '$1 == "insmod" && !seen[$2]++ {print $2}' | while read -r module; do
        cp "$module" "$work/initrd"
        basename "$module" >>"$work/initrd/modules"
    done
    cat >"$work/initrd/init" <<'END'
#!/busybox sh
for module in $(/busybox cat /modules); do /busybox insmod "/$module"; done
/busybox mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
exec /busybox switch_root /host /bin/sh "$script"
END
    chmod +x "$work/initrd/init"
    (cd "$work/initrd" && find . | cpio --quiet -o -H newc) >"$1/initrd"
}

run() {
    folder=$1 version=$2
    shift 2
    script=$(mktemp -p "$folder")
    trap 'rm "$script"' EXIT
    # bash can quote, and sh cannot.
    bash -c 'echo "cd ${PWD@Q}; exec ${*@Q}"' - "$(realpath "$0")" guest "$version" "$@" >"$script"
    qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 6G -nic none -display none -serial stdio -no-reboot \
        -kernel "$folder/kernel" -initrd "$folder/initrd" \
        -append "console=ttyS0 quiet panic=-1 script=\"$(realpath "$script")\"" \
        -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap </dev/null
}

guest() {
    export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/run/home TMPDIR=/run/tmp LANG=C.UTF-8
    mount -t proc proc /proc
    mount -t sysfs sys /sys
    mount -t devtmpfs dev /dev
    mkdir /dev/shm
    for point in /dev/shm /run /var/lib/nfs; do mount -t tmpfs tmpfs "$point"; done
    mkdir /run/export /run/here /run/there /run/rpcbind "$HOME" "$TMPDIR"
    mkdir /var/lib/nfs/sm /var/lib/nfs/sm.bak
    touch /var/lib/nfs/etab /var/lib/nfs/rmtab
    mount -t tmpfs tmpfs /run/export
    mount -t nfsd nfsd /proc/fs/nfsd
    hostname localhost
    ip link set lo up
    ip netns add there
    ip link add eth0 up type veth peer eth0 netns there
    ip address add 10.0.0.1/24 dev eth0
    ip -n there address add 10.0.0.2/24 dev eth0
    ip -n there link set eth0 up
    ip -n there link set lo up
    rpcbind
    exportfs -i -o rw,no_root_squash,no_subtree_check,fsid=0 '*:/run/export'
    rpc.mountd
    rpc.statd --no-notify
    rpc.nfsd --grace-time 10 --lease-time 10
    [ "$1" = 3 ] && root=/run/export locks=,nolock || root=/ locks=
    mount -t nfs -o "vers=$1" "10.0.0.1:$root" /run/here
    # Within one network namespace, or under one name, two mounts are one client to the server.
    nsenter --net=/run/netns/there unshare --uts sh -c \
        "hostname there && mount -t nfs -o vers=$1$locks 10.0.0.1:$root /run/there"
    shift
    "$@" && echo "the command succeeded"
    busybox poweroff -f
}

"$@"
