"""Ordinary Python that real clients have stumbled over."""

import hashlib
import math
from datetime import timedelta
from typing import Annotated

from django.core.files.uploadedfile import UploadedFile
from pydantic import AfterValidator, AnyUrl, BaseModel, Field

from mcp_tools import Hint, Registry
from tests.site.desk.models import Note

notes = Registry("notes")


@notes.tool(annotations=Hint.READ_ONLY)
def list_notes() -> list[str]:
    """List the notes."""
    return list(Note.objects.order_by("id").values_list("text", flat=True))


@notes.tool(annotations=Hint.READ_ONLY)
def count_notes() -> int:
    """Count the notes."""
    return Note.objects.count()


@notes.tool(annotations=Hint.READ_ONLY)
def get_postcode() -> str:
    """Give text that is also valid JSON."""
    return "10115"


@notes.tool(annotations=Hint.READ_ONLY)
def is_archived() -> bool:
    """Say whether the notes are archived."""
    return False


class Parcel(BaseModel):
    recipient: str = Field(pattern=r"^\w+$")  # In JavaScript, \w is ASCII only.
    code: str = Field(pattern=r"^(?P<depot>[A-Z]+)\-\d+$")  # JavaScript cannot compile this.
    transit: timedelta
    tracking: AnyUrl
    insured: bool


@notes.tool(annotations=Hint.READ_ONLY)
def track_parcel(
    recipient: Annotated[str, Field(pattern=r"^\w+$")],
    code: Annotated[str, Field(pattern=r"^(?P<depot>[A-Z]+)\-\d+$")],
    max_price: float = math.inf,
) -> Parcel:
    """Track a parcel."""
    return Parcel(
        recipient=recipient,
        code=code,
        transit=timedelta(seconds=1.5),
        tracking="https://parcels.example/?codes=LIS|42",
        insured=max_price == math.inf,
    )


@notes.tool(annotations=Hint.READ_ONLY)
def weigh_scan(scan: UploadedFile) -> str:
    """Give a file's name and checksum."""
    return f"{scan.name} {hashlib.sha256(scan.read()).hexdigest()}"


class NewNote(BaseModel):
    text: str


def _not_shouted(text: str) -> str:
    if text.isupper():
        raise ValueError("Do not write in capitals")
    return text


@notes.tool(annotations=~Hint.DESTRUCTIVE)
def add_note(text: Annotated[str, AfterValidator(_not_shouted)]) -> NewNote:
    """Add a note. Its rule is not in the schema, so only the server can apply it."""
    return NewNote(text=Note.objects.create(text=text).text)


@notes.tool(annotations=Hint.DESTRUCTIVE, approval=True)
def rewrite_notes(text: str) -> str:
    """Give every note the same text."""
    return f"Rewrote {Note.objects.update(text=text)}."


@notes.tool(annotations=Hint.DESTRUCTIVE, confirm="Delete every note?")
def delete_notes() -> str:
    """Delete every note."""
    return f"Deleted {Note.objects.all().delete()[0]}."
