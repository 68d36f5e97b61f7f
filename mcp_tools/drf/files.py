"""Finding the files among a view's or a serializer's arguments."""

from typing import Any

from mcp_tools.declarations.scalars import Misfit
from mcp_tools.declarations.unions import closest
from mcp_tools.declarations.uploads import FILE_SCHEMA, upload
from mcp_tools.exceptions import InvalidArguments
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import branches, type_of, types_of


def with_uploads(value: Any, schema: Any, root: JSON, path: str = "") -> Any:
    """The value with an UploadedFile wherever the schema has a file."""
    options = list(branches(schema, root))
    if isinstance(value, dict):
        options = closest(value, options)[:1]
    else:
        options = [each for each in options if type_of(value) in types_of(each)] or options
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


def _upload(value: Any, path: str) -> Any:
    try:
        return upload(value)
    except Misfit as misfit:
        raise InvalidArguments([f"{path.lstrip('.')}: {misfit}"]) from None
