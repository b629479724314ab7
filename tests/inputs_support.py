"""Write input files, and read them back as notes."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq

from sdoh_ray.data.files import find_sources
from sdoh_ray.data.notes import Reading, check_columns, read_notes

HEADER = ("note_id", "patient_id", "date", "text")
ROWS = [
    ("001", "07", "2024-01-05", 'No car; says "too far",\r\nand lives\talone. '),
    ("1e3", "07", "01/02/2024", " Café owner | married."),
    ("001", None, None, "NA"),
]


def write(folder, name, content):
    """Text or bytes as they are, and a dict of columns as Parquet."""
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        pq.write_table(pa.table(content), path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(inputs, *columns, **options):
    sources, reading = find_sources(map(str, inputs if isinstance(inputs, list) else [inputs])), Reading(**options)
    for source in sources:
        check_columns(source, reading)
    rows = [row for table in read_notes(sources, reading) for row in table.to_pylist()]
    return [tuple(row[name] for name in columns or HEADER) for row in rows]


def outcomes(path, **options):
    """Each row's id with its text, or with None if it was rejected."""
    return [(n, None if reason else text) for n, text, reason in read(path, "note_id", "text", "reason", **options)]


def as_csv(rows=ROWS, header=HEADER, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows])
    return text.getvalue()


def as_json_lines(objects):
    return "".join(json.dumps(item) + "\n" for item in objects)
