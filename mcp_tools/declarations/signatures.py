"""A Python callable, read as a contract: its description, its input and its result."""

import inspect
import sys
import types
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

from django.forms import BaseForm
from django.utils.module_loading import import_string
from pydantic import BaseModel, Field, ValidationError
from pydantic.fields import FieldInfo

from mcp_tools.declarations import callables
from mcp_tools.declarations.adapters import Adapter
from mcp_tools.declarations.annotations import (
    bare,
    mentions,
    note_in,
    readable,
    resolve,
    typed_dict,
    unaliased,
)
from mcp_tools.declarations.arguments import Tidier
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.docstrings import split_docstring
from mcp_tools.declarations.plain import BLANKS, plain_parameters
from mcp_tools.declarations.problems import problems_of, refuse
from mcp_tools.declarations.results import Returns, with_files
from mcp_tools.declarations.schemas import published_input, raw_validator
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import branches, described


class Bound(NamedTuple):
    """A handler with its arguments validated, and ready to run."""

    run: Callable[[], Any]
    arguments: Mapping[str, Any]  # As the handler gets them, for call middleware to read.


class Signature:
    """The contract that a function's signature and docstring state."""

    hides_arguments = False

    def __init__(self, func: Callable[..., Any], source: Any, raw_schema: JSON | None) -> None:
        if callables.yields(func):
            raise ValueError("a handler cannot yield. Return a value, and use ctx.progress().")
        self._func = func
        signature = callables.signature_of(func)
        self.docstring = inspect.cleandoc(callables.docstring_of(func) or "")
        self.returns = Returns(_resolve(signature.return_annotation, source, "the return value"))
        self.output_schema = self.returns.schema
        self.tool_result = self.returns.tool_result

        self._contexts: list[str] = []
        self._positional: list[str] = []
        fields, extras = self._read_parameters(signature, source, raw_schema is not None)
        # What **kwargs would otherwise let a caller overrule.
        self._reserved = (
            set() if extras is None else {*callables.frozen_names(func), *self._contexts}
        )
        # With one model as its only argument, the model's own fields are the arguments.
        (name, annotation), *others = fields.items() or [("", None)]
        self._model = name if not others and extras is None and _is_model(annotation) else None
        if self._model:
            self._adapter = Adapter(_validated(annotation))
            self._schema = self._adapter.schema()
            self.description = _describe_fields(self._schema, self.docstring)
        else:
            bare_names = [name for name in fields if not _has_description(name, fields, signature)]
            self.description, descriptions = split_docstring(self.docstring, bare_names)
            self._adapter = _adapter(fields, extras, signature, descriptions)
            self._schema = self._adapter.schema()

        self._plain = plain_parameters(self._schema)
        self._raw_schema, self._is_open = raw_schema, bool(self._model or extras)
        self.accepted_schema = raw_schema or self._schema  # With aliases, which are not published.
        if raw_schema is None:
            self.input_schema = published_input(self._schema)
        else:
            self._check_raw = raw_validator(raw_schema)
            self.input_schema = published_input(raw_schema, is_python=False)
            self.description = self.docstring  # A raw schema takes no text from it.
        if self.input_schema.get("type") != "object":
            raise ValueError('the input schema must have "type": "object".')
        listed = set() if self._is_open else self.input_schema.get("properties", {}).keys()
        if lost := listed - self._schema.get("properties", {}).keys():
            raise ValueError(f"input_schema has {min(lost)!r}. Add that parameter, or **kwargs.")
        generated = (self.output_schema, self.input_schema if raw_schema is None else None)
        self.is_recursive = any("$defs" in schema for schema in generated if schema)

    def bind(self, arguments: JSON, context: Context) -> Bound:
        """Raises InvalidArguments."""
        values = self._validate(arguments, context)
        keywords = {self._model: values} if self._model else dict(values)
        for name in self._contexts:
            keywords[name] = context
        positional = [keywords.pop(name) for name in self._positional]

        def run() -> Any:
            return with_files(self._func(*positional, **keywords), context.request)

        if isinstance(values, BaseForm):
            return Bound(run, dict(values.cleaned_data))
        # A sole serializer holds its fields in validated_data. A sole model yields its own.
        return Bound(run, dict(getattr(values, "validated_data", values)))

    def _validate(self, arguments: JSON, context: Context) -> Any:
        problems = [
            f"{name!r}: Unknown argument." for name in sorted(self._reserved & arguments.keys())
        ]
        if self._raw_schema is not None:
            tidier = Tidier(self._raw_schema, strict=not self._is_open)
            arguments = tidier.tidy(arguments)
            problems += tidier.problems
        tidied, size = arguments, len(arguments)
        if not self._is_tidy(arguments):
            tidier = Tidier(self._schema, strict=self._raw_schema is None)
            tidied, size = tidier.tidy(arguments), tidier.size
            problems += tidier.problems
        try:
            values = self._adapter.validate_arguments(tidied, size, context)
        except ValidationError as error:
            raise refuse(problems + problems_of(error)) from None
        if self._raw_schema is not None:
            problems += self._check_raw(self._as_validated(arguments, values))
        if problems:
            raise refuse(problems)
        return values

    def _is_tidy(self, arguments: JSON) -> bool:
        return all(
            type(value) is self._plain.get(name) and value not in BLANKS
            for name, value in arguments.items()
        )

    def _as_validated(self, arguments: JSON, values: Any) -> JSON:
        """With the numbers that the signature made of text, where the raw schema names no type."""
        values = vars(values) if isinstance(values, BaseModel) else values
        return arguments | {
            name: values[name]
            for name, schema in self.input_schema.get("properties", {}).items()
            if isinstance(arguments.get(name), str)
            and isinstance(values.get(name), int | float)
            and not any("type" in option for option in branches(schema, self.input_schema))
        }

    def _read_parameters(
        self, signature: inspect.Signature, source: Any, has_raw_schema: bool
    ) -> tuple[dict[str, Any], Any]:
        """The annotations of the arguments, and that of **kwargs if there is one."""
        fields, extras = {}, None
        for name, parameter in signature.parameters.items():
            annotation = _resolve(parameter.annotation, source, f"parameter {name!r}")
            if parameter.kind is parameter.VAR_POSITIONAL:
                raise ValueError(f"a model cannot fill *{name}. Take a list: '{name}: list[str]'.")
            if parameter.kind is parameter.POSITIONAL_ONLY:
                self._positional.append(name)
            if parameter.kind is parameter.VAR_KEYWORD:
                extras = annotation
            elif Context in map(bare, (annotation, *get_args(bare(annotation)))):
                self._contexts.append(name)
            elif parameter.annotation is parameter.empty and not has_raw_schema:
                raise ValueError(
                    f"parameter {name!r} has no type annotation. Add one, such as "
                    f"'{name}: str', so that the model knows what to send."
                )
            else:
                fields[name] = annotation
        return fields, extras


def _adapter(
    fields: dict[str, Any], extras: Any, signature: inspect.Signature, descriptions: dict[str, str]
) -> Adapter:
    # A TypedDict, unlike a model, takes any name: "schema", "model_config" or "_private".
    annotations = {}
    for name, annotation in fields.items():
        base, metadata = _opened(_validated(annotation))
        default = signature.parameters[name].default
        if default is None:
            base = Union[base, None]  # noqa: UP007
        if default is not inspect.Parameter.empty:
            metadata.append(default if isinstance(default, FieldInfo) else Field(default))
        note = descriptions.get(name) or note_in(metadata)
        # First in line, so that a Field() with a description of its own wins.
        annotations[name] = Annotated[
            (base, Field(description=note) if note else Field(), *metadata)
        ]
    return Adapter(typed_dict("Arguments", annotations, extras=extras))


def _opened(annotation: Any) -> tuple[Any, list[Any]]:
    """The type and its metadata. Pydantic ignores a default or an alias inside a `type` alias."""
    if get_origin(opened := unaliased(annotation)) is not Annotated:
        return annotation, []
    inner, *outer = get_args(opened)
    base, metadata = _opened(inner)
    return base, [*metadata, *outer]


def _has_description(name: str, fields: dict[str, Any], signature: inspect.Signature) -> bool:
    metadata = [*_opened(fields[name])[1], signature.parameters[name].default]
    own = [each for each in metadata if isinstance(each, FieldInfo) and each.description]
    return bool(own or note_in(metadata[:-1]))


def _describe_fields(schema: JSON, docstring: str) -> str:
    """Give a sole model's fields what the docstring says of them, and return the rest of it."""
    fields = schema.get("properties", {})
    names = [name for name, field in fields.items() if not field.get("description")]
    description, found = split_docstring(docstring, names)
    fields.update({name: described(fields[name], text) for name, text in found.items()})
    return description


def _resolve(annotation: Any, source: Any, what: str) -> Any:
    if annotation is inspect.Signature.empty:
        return Any
    try:
        return readable(resolve(annotation, getattr(source, "__globals__", {})))
    except NameError as error:
        raise ValueError(
            f"the annotation of {what} cannot be resolved: {error}. Define or import that name at "
            "the top level of the module, outside 'if TYPE_CHECKING'."
        ) from None


def _is_model(annotation: Any) -> bool:
    base = bare(annotation)
    return _validates_itself(base) or (isinstance(base, type) and issubclass(base, BaseModel))


def _validates_itself(annotation: Any) -> bool:
    return _is_form(annotation) or _is_serializer(annotation)


def _is_form(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseForm)


def _is_serializer(annotation: Any) -> bool:
    # No class can be a serializer before their module is loaded, and loading it is slow.
    module = sys.modules.get("rest_framework.serializers")
    return bool(
        module and isinstance(annotation, type) and issubclass(annotation, module.BaseSerializer)
    )


def _validated(annotation: Any) -> Any:
    """With each form and serializer in it as a type that pydantic can validate."""
    if not mentions(annotation, _validates_itself):
        return annotation
    annotation = unaliased(annotation)
    if _is_form(annotation):
        from mcp_tools.declarations.django_forms.arguments import form_argument

        return form_argument(annotation)
    if _is_serializer(annotation):
        return import_string("mcp_tools.drf.arguments.serializer_argument")(annotation)
    origin, arguments = get_origin(annotation), tuple(map(_validated, get_args(annotation)))
    return (Union if origin is types.UnionType else origin)[arguments]
