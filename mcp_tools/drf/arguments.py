"""A serializer as a hand-written tool's argument, and the files among any arguments."""

from contextlib import suppress
from typing import Annotated, Any

from pydantic import AfterValidator, ValidationInfo, WithJsonSchema
from rest_framework.generics import GenericAPIView

from mcp_tools.declarations.context import Context
from mcp_tools.declarations.permissions import drf_request
from mcp_tools.drf.fake_views import stand_in_contexts
from mcp_tools.drf.openapi import inspecting
from mcp_tools.exceptions import InvalidArguments
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import branches, type_of, types_of
from mcp_tools.schemas.arguments import FILE_SCHEMA, Misfit, closest, upload


def serializer_argument(serializer_class: Any) -> Any:
    """A type that pydantic describes and validates by way of the serializer."""
    for context in stand_in_contexts():
        request = drf_request(context, "POST")
        view: Any = GenericAPIView(request=request, swagger_fake_view=True)
        with suppress(Exception):
            _ = serializer_class(context={"request": request, "view": view}).fields
            break
    with inspecting(view, "POST") as inspector:
        described = serializer_class(context={"request": request, "view": view})
        schema = inspector.describe(described, "request") or {"type": "object"}

    def validate(data: Any, info: ValidationInfo) -> Any:
        assert isinstance(info.context, Context)
        request = drf_request(info.context, "POST")
        data = with_uploads(data, schema, schema)
        serializer = serializer_class(data=data, context={"request": request})
        serializer.is_valid(raise_exception=True)
        return serializer

    return Annotated[Any, AfterValidator(validate), WithJsonSchema(schema)]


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
