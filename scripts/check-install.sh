#!/usr/bin/env bash
# Install a wheel built from the repository, then from its git URL, and score notes with each from another folder.
# The dependencies are those of .venv, so only this package is installed anew.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
python=$repository/.venv/bin/python
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
cp "$repository/examples/notes.csv" .

"$python" -m pip wheel --quiet --no-deps --wheel-dir wheels "$repository"
for source in wheels/*.whl "git+file://$repository"; do
  rm -rf site out
  "$python" -m pip install --quiet --no-deps --target site "$source"
  export PYTHONPATH=$work/site
  "$python" -c "import sdoh_ray; assert sdoh_ray.__file__.startswith('$work/site')"
  "$repository/scripts/loopback-only" site/bin/sdoh score notes.csv -o out | grep 'Scored 4 notes'
done
