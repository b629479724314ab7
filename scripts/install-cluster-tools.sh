#!/usr/bin/env bash
# install-cluster-tools.sh VENV: an S3 server and Kubernetes' schemas, for the cluster tests. It takes micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -x .venv-seaweedfs/bin/weed ] || micromamba create --quiet --yes --channel conda-forge --prefix "$PWD/.venv-seaweedfs" seaweedfs
"$1/bin/python" -m pip install --quiet --constraint constraints.txt kubernetes-validate
