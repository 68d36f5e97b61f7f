import hashlib

from django.core.files.uploadedfile import UploadedFile

from mcp_tools import Hint, tool
from mcp_tools.drf import register_model
from tests.site.desk.models import Note

register_model(Note, ["id", "text"], basename="shown_note")  # So that there is query_data.


@tool(annotations=Hint.READ_ONLY, ui="views/counter.html")
def count_from(start: int) -> dict:
    """Gives the next number."""
    return {"next": start + 1}


@tool(annotations=Hint.READ_ONLY)
def checksum(file: UploadedFile) -> str:
    """Gives a file's name and checksum."""
    return f"{file.name} {hashlib.sha256(file.read()).hexdigest()}"
