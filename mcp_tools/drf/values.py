"""Arguments as a serializer takes them: uploads for files, values for labels, ids for names."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Annotated, Any

from django.apps import apps
from pydantic import AfterValidator, ValidationInfo, WithJsonSchema
from rest_framework.exceptions import ValidationError
from rest_framework.generics import GenericAPIView

from mcp_tools.declarations.context import Context
from mcp_tools.declarations.permissions import drf_request
from mcp_tools.drf.introspection import stand_in_contexts
from mcp_tools.drf.openapi import inspecting
from mcp_tools.openapi.schemas import converted, with_uploads
from mcp_tools.protocol import JSON
from mcp_tools.schemas.choices import NoSuchName, Related, choice_for
from mcp_tools.schemas.errors import Misfit, Path
from mcp_tools.schemas.json_schema import LABELS, RELATED, SLUG
from mcp_tools.sources.relations import related_by_tools

_MAX_UNKNOWN = 5  # Of one argument. Each name that is not found costs a search for others.


def serializer_argument(serializer_class: Any) -> Any:
    """A type that pydantic describes and validates by way of the serializer."""
    for context in stand_in_contexts():
        request = drf_request(context, "POST")
        view: Any = GenericAPIView(request=request, swagger_fake_view=True)
        with suppress(Exception):
            _ = serializer_class(context={"request": request, "view": view}).fields
            break
    with inspecting(view, "POST") as inspector:
        inspector.takes_names = True
        described = serializer_class(context={"request": request, "view": view})
        schema = inspector.describe(described, "request") or {"type": "object"}

    def validate(data: Any, info: ValidationInfo) -> Any:
        assert isinstance(info.context, Context)
        context = info.context
        names = NamedValues(lambda _, *rows: related_by_tools(context, *rows, shows_names=True))
        data = with_uploads(names.resolve(data, schema), schema)
        serializer = serializer_class(data=data, context={"request": drf_request(context, "POST")})
        if not serializer.is_valid():
            raise ValidationError(names.explain(serializer.errors))
        return serializer

    return Annotated[Any, AfterValidator(validate), WithJsonSchema(schema)]


class NamedValues:
    """Puts a choice's value in place of its label, and a row's id in place of its name.

    Text that names nothing is left for the view, which may take more than was described.
    """

    def __init__(self, related: Callable[[str, Any, Any], Related]) -> None:
        """`related` takes an argument's name, a model, and the field that stands for a row."""
        self._related: Callable[[str, Any, Any], Related] = cache(related)
        # For each argument that may be refused, what could have been sent.
        self._advice: dict[str, dict[str, None]] = defaultdict(dict)
        self._unknown: set[str] = set()  # The arguments that are a name which was not found.

    def resolve(self, arguments: Any, schema: JSON) -> Any:
        """Raises InvalidArguments for text that could mean two things."""
        return converted(arguments, schema, schema, self._convert)

    def explain(self, errors: Any) -> Any:
        """A serializer's errors, with what could have been sent."""
        if not isinstance(errors, dict):
            return errors
        errors = dict(errors)
        for argument, advice in self._advice.items():
            name = argument if argument in errors else argument.removeprefix("new_")
            if name in errors:
                own = errors[name] if isinstance(errors[name], list) else [errors[name]]
                # DRF's own words for an unknown name are that it should have been an id.
                errors[name] = [*([] if argument in self._unknown else own), *advice]
        return errors

    def _convert(self, value: Any, option: JSON, path: Path) -> Any:
        if value == "" or isinstance(value, list) or not option.keys() & {LABELS, RELATED}:
            return NotImplemented
        argument = str(path[0])
        if len(self._advice.get(argument, ())) >= _MAX_UNKNOWN:
            return value
        try:
            if LABELS in option:
                return choice_for(value, dict(option[LABELS]))
            model = apps.get_model(option[RELATED])
            if SLUG in option:
                return self._slug_for(value, argument, model, option[SLUG])
            if isinstance(value, float) and value % 1:  # The serializer would round it.
                raise Misfit("Input should be an id or a name.")
            if isinstance(value, str | dict) and value != "null":
                key = self._related(argument, model, model._meta.pk).id_for(value)
                return key if isinstance(key, int) else str(key)
        except NoSuchName as unknown:
            self._advice[argument][str(unknown)] = None
            if RELATED in option and SLUG not in option and len(path) == 1:
                self._unknown.add(argument)
        return value

    def _slug_for(self, value: Any, argument: str, model: Any, slug: str) -> Any:
        """As with a choice's value, a slug that exists is never taken for a name."""
        # Digits may have been meant as an id, which this field does not take.
        if not isinstance(value, str | dict) or value == "null" or str(value).isdecimal():
            return value
        related = self._related(argument, model, model._meta.get_field(slug))
        if isinstance(value, str) and ("\0" in value or related.exists(value)):
            return value
        return related.id_for(value)
