"""Put PhysioNet's file in the order that the paper's `amended` split counts: by note and sentence, with text.

python examples/sort_physionet.py SDOH_MIMICIII_physio_release.csv sorted.csv
"""

import sys

import pandas as pd

rows = pd.read_csv(sys.argv[1]).dropna(subset="text")
rows.sort_values(["note_id", "sentence_index"]).to_csv(sys.argv[2], index=False, mode="x")
