#!/usr/bin/env bash
# Rebuild the starter model: recipe/build.sh NOTES_FOLDER WORK_FOLDER
# NOTES_FOLDER holds notes.parquet (see docs/starter.md). The model ends up in WORK_FOLDER/starter.
set -euo pipefail
here=$(dirname "$0")
work=$2

python "$here/prepare.py" "$1" "$work"
sdoh train "$work/note_sentences.csv" "$work/written_sentences.csv" -o "$work/first"
sdoh train "$work/second_round.csv" -o "$work/labeller" --set start_from="$work/first" \
  --set epochs=1 --set learning_rate=2e-4 --set about="$(cat "$here/about.md")"
sdoh cascade --labeller "$work/labeller" --notes "$work/train_notes.parquet" -o "$work/starter"
rm -r "$work/starter/labeller/splits"
