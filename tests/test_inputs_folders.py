"""Finding notes in folders and by patterns."""

import gzip
from functools import partial

import pytest
from inputs_support import outcomes, read, write
from upath import UPath

from sdoh_ray.errors import UserError


@pytest.fixture
def file(tmp_path):
    return partial(write, tmp_path)


def test_a_partitioned_folder_with_its_bookkeeping(file, tmp_path, caplog):
    part = {"note_id": [1], "text": ["a"]}
    file("note_date=2024-01-05/person_id=007/part-0.parquet", part)
    file("note_date=2024-01-06 10%3A00/person_id=__HIVE_DEFAULT_PARTITION__/part-0.parquet", part)
    file("_temporary/0/part-0.parquet", part)
    for name in ("README.txt", "LICENSE.txt", "_SUCCESS", ".part-0.parquet.crc", ".hidden/a.txt"):
        file(name, "Not a note.")
    assert read(tmp_path) == [("1", "007", "2024-01-05", "a"), ("1", None, "2024-01-06 10:00", "a")]
    assert not caplog.text


def test_a_folder_of_text_files(file, tmp_path, caplog):
    file("007.txt", "\ufeffa\r\nb"), file("_x.TXT", ""), file("ward [2]/1.txt.gz", gzip.compress(b"c"))
    file("damaged.txt.gz", "d"), file("wide.txt", "Married.".encode("utf-16-le")), file("scan.pdf", "e")
    file("table.txt", "NOTE_ID|NOTE_TEXT\n1|Married.\n")
    assert outcomes(tmp_path) == [
        ("007", "a\r\nb"),
        ("_x", ""),
        ("damaged", None),
        ("table", None),
        ("ward [2]/1", "c"),
        ("wide", None),
    ]
    assert "scan.pdf" in caplog.text


@pytest.mark.parametrize("is_local", [True, False])
def test_patterns_match_files_and_folders_once(tmp_path, is_local):
    root = UPath(tmp_path if is_local else "memory://patterns")
    for number, name in enumerate(("2023/a.csv", "2024-01/a.csv", "2024-02/deep/a.csv")):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"note_id,text\n{number},a\n")
    assert read(f"{root}/2024-*", "note_id") == [("1",), ("2",)]
    assert read([f"{root}/**/*.csv", root, root / "2023/a.csv"], "note_id") == [("0",), ("1",), ("2",)]
    with pytest.raises(UserError, match="holds no file"):
        read(f"{root}/*.parquet")
    with pytest.raises(UserError, match="no file or folder"):
        read(root / "2025")


def test_links_are_followed_and_count_once(file, tmp_path):
    folder = file("in/a.csv", "note_id,text\n1,a\n").parent
    (folder / "latest.csv").symlink_to("a.csv")
    (folder / "loop").symlink_to(folder)
    (folder / "more").symlink_to(file("elsewhere/2.txt", "b").parent)
    (folder / "z.csv").symlink_to(file("blobs/9f3a", "note_id,text\n3,c\n"))
    assert outcomes(folder) == [("1", "a"), ("more/2", "b"), ("3", "c")]
    assert outcomes(folder / "z.csv") == [("3", "c")]


def test_a_partitioned_folder_of_text_files(file, tmp_path):
    file("person_id=007/note_date=2024-01-05/a.txt", "Married.")
    assert read(tmp_path) == [("person_id=007/note_date=2024-01-05/a", "007", "2024-01-05", "Married.")]


def test_a_text_file_keeps_its_name_as_its_id(file, tmp_path):
    file("İzmir.txt", "a"), file("b.txt.TXT", "b")
    assert outcomes(tmp_path) == [("b.txt", "b"), ("İzmir", "a")]
