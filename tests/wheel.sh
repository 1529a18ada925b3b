#!/usr/bin/env bash
# Installs Shoal as a user would, outside the checkout, and runs the demo there.
# With "git", from the checkout's last commit by a git URL; otherwise from a built wheel.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
export SHOAL_HOME=$scratch/home

"${PYTHON:-python3}" -m venv venv
pip="venv/bin/pip --quiet --disable-pip-version-check"
if [ "${1:-}" = git ]; then
    source="git+file://localhost$root" # An older pip refuses a URL with no host.
else
    $pip wheel --no-deps "$root"
    source="file://$(echo "$scratch"/shoal-*.whl)"
fi
$pip install --no-compile -c "$root/constraints.txt" "shoal @ $source"

expect_to_name() { # EXTRA ARGUMENT...
    if said=$(venv/bin/shoal "${@:2}" 2>&1) || [[ $said != *"pip install '.[$1]'"* ]]; then
        echo "shoal ${*:2} did not name the $1 extra: $said" >&2
        exit 1
    fi
}
expect_to_name demo demo
expect_to_name kubernetes list --on kubernetes
expect_to_name s3 run --output-dir s3://bucket/run true
expect_to_name etcd torchrun --nnodes 1:2 --rdzv-backend etcd --rdzv-endpoint 127.0.0.1:1 --no-python true

package=$(echo venv/lib/python*/site-packages/shoal)
diff <(cd "$root/src/shoal" && git ls-files | sort) \
    <(cd "$package" && find . -type f ! -name '*.pyc' -printf '%P\n' | sort)

$pip install --no-compile -c "$root/constraints.txt" "shoal[demo] @ $source"
venv/bin/shoal demo
