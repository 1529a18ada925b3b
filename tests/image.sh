#!/usr/bin/env bash
# Builds both images of deploy/Dockerfile with buildah, and trains in one. Needs root, on Debian.
# No image registry is asked: the base is made from Debian's packages, and pip in it gets this
# machine's certificates and folder of wheels.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
if ! hash buildah debootstrap 2>/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends buildah debootstrap
fi
scratch=$(mktemp -d)
buildah() { command buildah --root "$scratch/storage" --runroot "$scratch/run" "$@"; }
trap 'buildah rm --all >/dev/null; umount -q "$scratch/storage/overlay" || true; rm -rf --one-file-system "$scratch"' EXIT
export BUILDAH_ISOLATION=chroot
cd "$scratch"

debootstrap --variant=minbase --include=python3-venv,python3-dev,ca-certificates bookworm base >debootstrap.log ||
    { tail debootstrap.log; exit 1; }
chroot base python3 -m venv /opt/python
cp "$root/constraints.txt" base/opt/python/
printf '%s\n' '[global]' 'constraint = /opt/python/constraints.txt' \
    'cert = /etc/ssl/certs/ca-certificates.crt' "find-links = ${PIP_FIND_LINKS:-}" \
    '[install]' 'compile = false' >base/etc/pip.conf
container=$(buildah from scratch)
buildah copy --quiet "$container" base /
buildah config --env PATH=/opt/python/bin:/usr/sbin:/usr/bin "$container"
buildah commit --quiet "$container" localhost/base >/dev/null

mounts=(--volume /etc/ssl/certs/ca-certificates.crt:/etc/ssl/certs/ca-certificates.crt:ro)
[ ! -d "${PIP_FIND_LINKS:-}" ] || mounts+=(--volume "$PIP_FIND_LINKS:$PIP_FIND_LINKS:ro")
build() { # TARGET; prints a container of it
    buildah build --layers --pull-never "${mounts[@]}" --build-arg BASE=localhost/base --target "$1" \
        --tag "localhost/$1" --file "$root/deploy/Dockerfile" "$root" >"$1.log" 2>&1 ||
        { tail -30 "$1.log" >&2; return 1; }
    buildah from --pull-never "localhost/$1"
}

operator=$(build operator)
buildah run "$operator" -- sh -euc '
    [ "$(id -u)" = 65532 ]
    shoal operator manifests --mpijob --image a | grep -c "^kind: Deployment" >/dev/null
    python -c "import shoal.kubernetes.operator.loop, importlib.util as u; assert not u.find_spec(\"torch\")"
    shoal operator run 2>&1 | grep "no kubeconfig"'

training=$(build training)
buildah run --volume "$root/tests/programs:/programs:ro" "$training" -- sh -euc '
    [ "$(id -u)" = 65532 ]
    export PYTHONPYCACHEPREFIX=/tmp/bytecode
    [ "$LD_LIBRARY_PATH" = /usr/local/nvidia/lib64 ]
    python -c "import shoal.kubernetes.pod.launcher, shoal.kubernetes.pod.worker"
    python -c "import torch; assert torch.compile(lambda x: x * x + 1)(torch.ones(4)).sum() == 8"
    export SCRATCH=$PWD
    shoal run --workers 1 -- python /programs/classifier.py
    shoal run --workers 2 --min-workers 2 -- python /programs/classifier.py
    grep "\"event\": \"finish\"" trace | grep -o "\"hash\": \"[0-9a-f]*" | uniq -c | grep "^ *3 "'
echo "both images work"
