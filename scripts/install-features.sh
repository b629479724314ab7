#!/usr/bin/env bash
# install-features.sh VENV: install what the feature tests need. It takes micromamba, and is safe to repeat.
set -euo pipefail
[ $# -eq 1 ] || { echo "usage: $0 VENV" >&2; exit 2; }
python=$(cd "$1" && pwd)/bin/python
cd "$(dirname "$0")/.."

"$python" -m pip install --quiet --constraint constraints.txt --editable ".[medcat]"

# spaCy's pipelines are not on PyPI. conda-forge has this one, as plain files.
if ! "$python" -m pip show --quiet en_core_web_sm 2>/dev/null; then
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  micromamba create --quiet --yes --no-deps --channel conda-forge --prefix "$scratch/env" \
    "spacy-model-en_core_web_sm=3.8"
  cp -R "$scratch"/env/en_core_web_sm* "$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"
fi

# scispaCy needs numpy 1, and everything else needs numpy 2.
[ -x .venv-scispacy/bin/pip ] || "$python" -m venv .venv-scispacy
.venv-scispacy/bin/python -m pip install --quiet "scispacy>=0.6.2"

"$python" -c 'from sdoh_ray.models.hub import Pretrained
Pretrained.pin("FacebookAI/roberta-base")
Pretrained.pin("sentence-transformers/all-MiniLM-L6-v2").fetch()'
