"""Notes from FHIR R4 DocumentReference resources."""

import base64
from email.message import Message
from typing import Any

from sdoh_ray.data.files import Record

_KINDS = ("text/plain", "text/html", "application/xhtml+xml")  # best first


def document_fields(record: Record) -> Record:
    """A resource as a note's columns, or with the reason why it is no note. URLs are never followed."""
    resource = record.fields
    fields: dict[str, Any] = {"note_id": resource.get("id"), "status": resource.get("status")}
    try:
        fields["patient_id"] = (_at(resource, "subject", "reference") or "").removeprefix("Patient/")
        fields["date"] = _at(resource, "context", "period", "start") or resource.get("date")
        problem = _add_text(resource, fields)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        problem = "a malformed DocumentReference, or an attachment that does not decode"
    return Record(record.row, fields, problem)


def _at(element: Any, *path: str) -> Any:
    for name in path:
        element = (element or {}).get(name)
    return element


def _add_text(resource: dict[str, Any], fields: dict[str, Any]) -> str | None:
    if resource["resourcetype"] != "DocumentReference":
        return "a FHIR resource of another type than DocumentReference"
    if "entered-in-error" in (resource.get("status"), resource.get("docstatus")):
        return "entered in error"
    attachments = [content["attachment"] for content in resource.get("content") or []]
    if not any(attachment.get("data") for attachment in attachments):
        has_url = any(attachment.get("url") for attachment in attachments)
        return "only a URL, which is never followed" if has_url else "no attachment"
    for kind in _KINDS:
        parts = [text for attachment in attachments if (text := _decoded(attachment, kind)) is not None]
        if parts:
            if kind != "text/plain":
                from inscriptis import get_text

                parts = [get_text(part) for part in parts]
            fields["text"] = "\n\n".join(parts)
            fields["converted"] = kind != "text/plain" or len(parts) > 1
            return None
    return "an attachment of another type than plain text or HTML"


def _decoded(attachment: dict[str, Any], kind: str) -> str | None:
    header = Message()
    header["Content-Type"] = attachment.get("contentType") or "text/plain"
    if header.get_content_type() != kind or not attachment.get("data"):
        return None
    data = base64.b64decode("".join(attachment["data"].split()), validate=True)
    return data.decode(header.get_content_charset("utf-8"))
