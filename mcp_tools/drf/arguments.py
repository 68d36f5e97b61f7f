"""A serializer as a hand-written tool's argument, and the files and names among any arguments."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Annotated, Any

from django.apps import apps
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
from mcp_tools.schemas.choices import NoSuchName, Related, choice_for
from mcp_tools.schemas.errors import Path, dotted
from mcp_tools.schemas.json_schema import LABELS, RELATED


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
        data = with_uploads(data, schema)
        serializer = serializer_class(data=data, context={"request": request})
        serializer.is_valid(raise_exception=True)
        return serializer

    return Annotated[Any, AfterValidator(validate), WithJsonSchema(schema)]


def with_uploads(value: Any, schema: JSON) -> Any:
    """The value with an UploadedFile wherever the schema has a file."""

    def convert(value: Any, option: JSON, path: Path) -> Any:
        is_file = option.get("properties") == FILE_SCHEMA["properties"]
        return upload(value) if is_file else NotImplemented

    return _converted(value, schema, schema, convert)


class NamedValues:
    """Puts a choice's value in place of its label, and a row's id in place of its name.

    Text that names nothing is left for the view, which may take more than was described.
    """

    def __init__(self, related: Callable[[str, Any], Related]) -> None:
        """`related` takes an argument's name and a model."""
        self._related = cache(related)
        self._choices: dict[str, str] = {}  # What to offer if an argument is refused.
        self._unknown: dict[str, str] = {}  # Why an argument's name was not found.

    def resolve(self, arguments: JSON, schema: JSON) -> JSON:
        """Raises InvalidArguments for text that could mean two things."""
        return dict(_converted(arguments, schema, schema, self._convert))

    def explain(self, errors: Any) -> Any:
        """A serializer's errors, with what could have been sent."""
        if not isinstance(errors, dict):
            return errors
        # DRF's own words for an unknown name are that it should have been an id.
        errors = errors | {name: [why] for name, why in self._unknown.items() if name in errors}
        for name in errors.keys() & self._choices.keys():
            own = errors[name] if isinstance(errors[name], list) else [errors[name]]
            errors[name] = [*own, self._choices[name]]
        return errors

    def _convert(self, value: Any, option: JSON, path: Path) -> Any:
        if value == "" or isinstance(value, list) or not option.keys() & {LABELS, RELATED}:
            return NotImplemented
        try:
            if LABELS in option:
                return choice_for(value, dict(option[LABELS]))
            if isinstance(value, str | dict):
                key = self._related(str(path[0]), apps.get_model(option[RELATED])).id_for(value)
                return key if isinstance(key, int) else str(key)
        except NoSuchName as unknown:
            (self._choices if LABELS in option else self._unknown)[str(path[0])] = str(unknown)
        return value


def _converted(
    value: Any, schema: Any, root: JSON, convert: Callable[[Any, JSON, Path], Any], path: Path = ()
) -> Any:
    """`convert` is offered each value with its schema, and gives NotImplemented to pass."""
    options = list(branches(schema, root))
    if isinstance(value, dict):
        options = closest(value, options)[:1] or options
    else:
        options = [each for each in options if type_of(value) in types_of(each)] or options
    for option in options if value is not None else ():
        fields, others = option.get("properties", {}), option.get("additionalProperties")
        if isinstance(value, list) and "items" in option:
            return [_converted(item, option["items"], root, convert, path) for item in value]
        try:
            if (result := convert(value, option, path)) is not NotImplemented:
                return result
        except Misfit as misfit:
            raise InvalidArguments([f"{dotted(path)}: {misfit}"]) from None
        if isinstance(value, dict) and (fields or isinstance(others, dict)):
            return {
                key: _converted(item, fields.get(key, others), root, convert, (*path, key))
                for key, item in value.items()
            }
    return value
