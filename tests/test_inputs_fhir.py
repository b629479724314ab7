"""Notes from FHIR bulk exports."""

import base64
import json
from functools import partial

import pytest
from inputs_support import HEADER, as_json_lines, read, write
from support import outside_data


@pytest.fixture
def file(tmp_path):
    return partial(write, tmp_path)


def document(*attachments, **fields):
    content = [{"attachment": attachment} for attachment in attachments]
    return {"resourceType": "DocumentReference", "id": "d1", "status": "current", "content": content} | fields


def inline(text, kind="text/plain", charset="utf-8"):
    return {"contentType": f"{kind}; charset={charset}", "data": base64.b64encode(text.encode(charset)).decode()}


def test_fhir_notes(file):
    html = inline("<style>p {}</style><p>No car &amp; no job.</p><script>x()</script>", "text/html")
    documents = [
        document(
            html,
            inline("Café.\r\n", charset="latin-1"),
            subject={"reference": "Patient/007"},
            date="2024-02-01",
            context={"period": {"start": "2024-01-05"}},
        ),
        document(html, status="superseded", date="2024-02-01", subject=None),
    ]
    plain, converted = read(file("a.ndjson", as_json_lines(documents)), *HEADER, "status", "converted")
    assert plain == ("d1", "007", "2024-01-05", "Café.\r\n", "current", False)
    assert converted[3].strip() == "No car & no job."
    assert converted[:3] + converted[4:] == ("d1", None, "2024-02-01", "superseded", True)


@pytest.mark.parametrize(
    ("resource", "reason"),
    [
        (document({"url": "Binary/1"}), "only a URL"),
        (document(inline("a", "application/pdf")), "another type"),
        (document(inline("a"), status="entered-in-error"), "entered in error"),
        (document(inline("a"), docStatus="entered-in-error"), "entered in error"),
        (document({"data": "not base64!"}), "malformed"),
        (document(content=7), "malformed"),
        (document(), "no attachment"),
        ({"resourceType": "Patient", "id": "d1", "text": {"div": "a"}}, "another type"),
    ],
)
def test_fhir_rejections_give_their_reason(file, resource, reason):
    [(note_id, given)] = read(file("a.ndjson", as_json_lines([resource])), "note_id", "reason")
    assert note_id == "d1"
    assert reason in given


def test_a_real_bulk_export():
    path = outside_data("DocumentReference.ndjson")
    resources = list(map(json.loads, path.read_text().splitlines()))
    assert read(path, "note_id", "status", "text", "reason") == [
        (r["id"], r["status"], base64.b64decode(r["content"][0]["attachment"]["data"]).decode(), None)
        for r in resources
    ]
