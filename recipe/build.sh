#!/usr/bin/env bash
# Rebuild the starter model: recipe/build.sh NOTES_FOLDER WORK_FOLDER
# NOTES_FOLDER holds notes.parquet and guevara/Iteration_1.csv (see docs/starter.md).
# The model ends up in WORK_FOLDER/starter.
set -euo pipefail
here=$(dirname "$0")
work=$2

round() { # NUMBER ROWS UNTAGGED_WEIGHT OPTION...
  python "$here/draw.py" "$work" "$1" "$2" "$3"
  sdoh train "$work/round-$1/rows.csv" --splits "$work/round-$1" -o "$work/model-$1" \
    --set epochs=1 --set lora_rank=48 --set batch_size=48 "${@:4}"
}

python "$here/prepare.py" "$1" "$work"
round 1 110000 1 --set learning_rate=6e-4
round 2 200000 1 --set learning_rate=6e-4 --set start_from="$work/model-1" --workers 2 --set transformer_dropout=true
# Hard rows are mostly tagged ones. The last round restores the doubt that real notes call for.
round 3 130000 4 --set learning_rate=3e-4 --set start_from="$work/model-2" --workers 2 \
  --set about="$(cat "$here/about.md")"
python "$here/average.py" "$work"
sdoh cascade --labeller "$work/labeller" --notes "$work/train_notes.parquet" -o "$work/starter"
