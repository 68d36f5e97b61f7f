"""A file as an argument: a name and base64 content."""

import base64
import mimetypes
from typing import Any

from django.core.exceptions import SuspiciousFileOperation
from django.core.files.uploadedfile import SimpleUploadedFile

from mcp_tools.declarations.scalars import Misfit
from mcp_tools.protocol import JSON

FILE_SCHEMA: JSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "description": "The file's name, with its extension."},
        "content": {"type": "string", "contentEncoding": "base64", "description": "In base64."},
    },
    "required": ["name", "content"],
}


def upload(value: Any) -> SimpleUploadedFile:
    """Raises Misfit."""
    try:
        name, content = value["name"], value["content"]
        # Encoders wrap their lines, drop the padding, or write a data: URL.
        text = "".join(content.rpartition("base64,")[2].split()).rstrip("=")
        data = base64.b64decode(text + "=" * (-len(text) % 4), altchars="-_", validate=True)
        kind = mimetypes.guess_type(name)[0] or "application/octet-stream"
        return SimpleUploadedFile(name, data, kind)
    except (AttributeError, KeyError, TypeError, ValueError, SuspiciousFileOperation):
        raise Misfit('A file is an object with a "name" and its "content" in base64.') from None
