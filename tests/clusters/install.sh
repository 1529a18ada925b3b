#!/bin/sh
# Installs what the test bed runs, and the packages that are named. The daemons are started by the
# tests, in their own namespaces.
set -eu

packages="chromium etcd-server fonts-dejavu-core iproute2 libseccomp2 mpich munge nftables
    openmpi-bin openssh-client openssh-server openssl slurm-client slurmctld slurmd $*"
# shellcheck disable=SC2086
if dpkg-query --show --showformat='${db:Status-Status}\n' $packages 2>&1 | grep -qv '^installed$'; then
    if [ ! -e /usr/sbin/policy-rc.d ]; then
        printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
        chmod +x /usr/sbin/policy-rc.d
        trap 'rm /usr/sbin/policy-rc.d' EXIT
    fi
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $packages
fi
