"""Print a run's findings: python examples/show_findings.py OUT"""

import sys

import pyarrow.parquet as pq

for finding in pq.read_table(f"{sys.argv[1]}/findings").to_pylist():
    tag = "_".join(filter(None, (finding["category"], finding["attribute"])))
    print(f"{finding['note_id']}  {tag:<24} {finding['score']:.2f}  {' '.join(finding['sentence'].split())}")
