"""A serializer as the annotation of a hand-written tool's argument."""

from contextlib import suppress
from typing import Annotated, Any

from pydantic import AfterValidator, ValidationInfo, WithJsonSchema
from rest_framework.generics import GenericAPIView

from mcp_tools.declarations.context import Context
from mcp_tools.declarations.permissions import drf_request
from mcp_tools.drf.files import with_uploads
from mcp_tools.drf.openapi import inspecting
from mcp_tools.drf.stand_ins import stand_in_contexts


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
