"""Files as arguments: a name and base64 content."""

import base64
import mimetypes
from typing import Any

from django.core.exceptions import SuspiciousFileOperation
from django.core.files.uploadedfile import SimpleUploadedFile

from mcp_tools.declarations.unions import closest
from mcp_tools.exceptions import InvalidArguments
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import branches

FILE_SCHEMA: JSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "description": "The file's name, with its extension."},
        "content": {"type": "string", "contentEncoding": "base64", "description": "In base64."},
    },
    "required": ["name", "content"],
}


def with_uploads(value: Any, schema: Any, root: JSON, path: str = "") -> Any:
    """The value with an UploadedFile wherever the schema has a file."""
    options = list(branches(schema, root))
    if isinstance(value, dict):
        options = closest(value, options)[:1]
    for option in options:
        fields, others = option.get("properties", {}), option.get("additionalProperties")
        if isinstance(value, list) and "items" in option:
            return [with_uploads(item, option["items"], root, path) for item in value]
        if value is not None and fields == FILE_SCHEMA["properties"]:
            return _upload(value, path)
        if isinstance(value, dict) and (fields or isinstance(others, dict)):
            return {
                key: with_uploads(item, fields.get(key, others), root, f"{path}.{key}")
                for key, item in value.items()
            }
    return value


def _upload(value: Any, path: str) -> SimpleUploadedFile:
    try:
        name, content = value["name"], value["content"]
        # Encoders wrap their lines, drop the padding, or write a data: URL.
        text = "".join(content.rpartition("base64,")[2].split()).rstrip("=")
        data = base64.b64decode(text + "=" * (-len(text) % 4), altchars="-_", validate=True)
        kind = mimetypes.guess_type(name)[0] or "application/octet-stream"
        return SimpleUploadedFile(name, data, kind)
    except (AttributeError, KeyError, TypeError, ValueError, SuspiciousFileOperation):
        problem = 'A file is an object with a "name" and its "content" in base64.'
        raise InvalidArguments([f"{path.lstrip('.')}: {problem}"]) from None
