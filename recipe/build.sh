#!/usr/bin/env bash
# Rebuild the starter model: recipe/build.sh NOTES_FOLDER WORK_FOLDER
# NOTES_FOLDER holds notes.parquet and guevara/Iteration_1.csv (see docs/starter.md).
# The model ends up in WORK_FOLDER/starter.
set -euo pipefail
here=$(dirname "$0")
work=$2

python "$here/prepare.py" "$1" "$work"
sdoh train "$work/round-1/rows.csv" --splits "$work/round-1" -o "$work/first" \
  --set epochs=1 --set batch_size=48 --set transformer_dropout=true
sdoh train "$work/round-2/rows.csv" --splits "$work/round-2" -o "$work/second" --set start_from="$work/first" \
  --set epochs=1 --set batch_size=48 --set learning_rate=4e-4
sdoh train "$work/round-3/rows.csv" --splits "$work/round-3" -o "$work/labeller" --set start_from="$work/second" \
  --set epochs=1 --set batch_size=48 --set learning_rate=3e-4 --set about="$(cat "$here/about.md")"
sdoh cascade --labeller "$work/labeller" --notes "$work/train_notes.parquet" -o "$work/starter"
rm -r "$work/starter/labeller/splits"
