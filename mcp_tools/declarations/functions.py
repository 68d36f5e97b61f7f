"""A Python callable as a handler: the contract that its signature and docstring state."""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Annotated, Any, Union, get_args, get_origin

from asgiref.sync import iscoroutinefunction
from django.core.files.uploadedfile import UploadedFile
from django.db.models import Model
from django.forms import BaseForm, BaseModelForm
from django.utils.module_loading import import_string
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
)
from pydantic.fields import FieldInfo

from mcp_tools.declarations.context import Context
from mcp_tools.declarations.handlers import Bound, blame
from mcp_tools.exceptions import DeclarationError
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import branches, described
from mcp_tools.schemas import introspection
from mcp_tools.schemas.arguments import Tidier
from mcp_tools.schemas.errors import Misfit, problems_of, refuse
from mcp_tools.schemas.forms import form_schema, with_model_limits
from mcp_tools.schemas.introspection import (
    bare,
    mentions,
    note_in,
    readable,
    resolve,
    split_docstring,
    typed_dict,
    unaliased,
)
from mcp_tools.schemas.json_schema import FORM, published_input, raw_validator
from mcp_tools.schemas.results import Returns, with_files
from mcp_tools.schemas.submissions import Submission, errors_of, keep_unsent
from mcp_tools.schemas.type_adapter import Adapter
from mcp_tools.schemas.values import FILE_SCHEMA, upload
from mcp_tools.stock import module_of


def form_argument(form_class: Any) -> Any:
    """A type that pydantic describes and validates by way of the form."""
    fields = _enabled(form_class.base_fields)
    if issubclass(form_class, BaseModelForm):
        fields = with_model_limits(fields, form_class._meta.model)
    schema = form_schema(fields, is_new=True) | {FORM: True}
    if not module_of(form_class.__init__).startswith("django.forms."):
        schema["additionalProperties"] = True  # It may add fields. validate() refuses the rest.
    wanted = inspect.signature(form_class).parameters.keys() & {"request", "user"}

    def validate(arguments: Any, info: ValidationInfo) -> Any:
        assert isinstance(info.context, Context)
        if not isinstance(arguments, dict):
            raise ValueError("Input should be an object")
        keywords = {name: getattr(info.context, name) for name in wanted}
        blank, submission = form_class(**keywords), Submission()
        path = f"{info.field_name}." if info.field_name else ""
        arguments = submission.tidy(arguments, _enabled(blank.fields), path=path, form=blank)
        submission.fill(blank, arguments, path)
        submission.check()
        form = form_class(data=submission.data, files=submission.files, **keywords)
        if not form.is_valid():
            raise refuse(list(errors_of(form, arguments, path)))
        keep_unsent(form, blank, arguments)
        return form

    return Annotated[Any, AfterValidator(validate), WithJsonSchema(schema)]


def _file_argument() -> Any:
    def validate(value: Any) -> "UploadedFile[Any]":
        try:
            return upload(value)
        except Misfit as misfit:
            raise ValueError(str(misfit)) from None

    return Annotated[Any, AfterValidator(validate), WithJsonSchema(FILE_SCHEMA)]


def _enabled(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: field for name, field in fields.items() if not field.disabled}


class Parameters:
    """Raises ValueError for one that a model could not fill."""

    def __init__(self, signature: inspect.Signature, source: Any, *, needs_types: bool) -> None:
        self._signature = signature
        self._fields: dict[str, Any] = {}  # The annotations of those that the caller fills.
        self._extras: Any = None  # The annotation of **kwargs.
        self.contexts: list[str] = []
        self.positional: list[str] = []
        for name, parameter in signature.parameters.items():
            annotation = resolved(parameter.annotation, source, f"parameter {name!r}")
            if parameter.kind is parameter.VAR_POSITIONAL:
                raise ValueError(f"a model cannot fill *{name}. Take a list: '{name}: list[str]'.")
            if parameter.kind is parameter.POSITIONAL_ONLY:
                self.positional.append(name)
            if parameter.kind is parameter.VAR_KEYWORD:
                self._extras = annotation
            elif Context in map(bare, (annotation, *get_args(bare(annotation)))):
                self.contexts.append(name)
            elif parameter.annotation is parameter.empty and needs_types:
                raise ValueError(
                    f"parameter {name!r} has no type annotation. Add one, such as "
                    f"'{name}: str', so that the model knows what to send."
                )
            else:
                self._fields[name] = annotation
        self.has_kwargs = self._extras is not None
        # Where a model, form or serializer is the only parameter, its fields are the arguments.
        self.sole_model: str | None = None
        if len(self._fields) == 1 and not self.has_kwargs:
            [(name, annotation)] = self._fields.items()
            if _is_model(annotation):
                self.sole_model = name

    def undescribed(self) -> list[str]:
        """The names of those that neither an annotation nor a default describes."""
        return [name for name in self._fields if not self._has_description(name)]

    def adapter(self, descriptions: dict[str, str]) -> Adapter:
        if self.sole_model:
            return Adapter(_validated(self._fields[self.sole_model]))
        # A TypedDict, unlike a model, takes any name: "schema", "model_config" or "_private".
        fields = {name: self._field(name, descriptions.get(name)) for name in self._fields}
        return Adapter(typed_dict("Arguments", fields, extras=self._extras))

    def _field(self, name: str, description: str | None) -> Any:
        base, metadata = _opened(_validated(self._fields[name]))
        default = self._signature.parameters[name].default
        if default is None:
            base = Union[base, None]  # noqa: UP007
        if default is not inspect.Parameter.empty:
            metadata.append(default if isinstance(default, FieldInfo) else Field(default))
        note = description or note_in(metadata)
        # First in line, so that a Field() with a description of its own wins.
        return Annotated[(base, Field(description=note) if note else Field(), *metadata)]

    def _has_description(self, name: str) -> bool:
        _, metadata = _opened(self._fields[name])
        default = self._signature.parameters[name].default
        fields = [each for each in (*metadata, default) if isinstance(each, FieldInfo)]
        return bool(note_in(metadata)) or any(field.description for field in fields)


def resolved(annotation: Any, source: Any, what: str) -> Any:
    """An annotation of the function `source`. Raises ValueError, which names `what` has it."""
    if annotation is inspect.Signature.empty:
        return Any
    try:
        return readable(resolve(annotation, getattr(source, "__globals__", {})))
    except NameError as error:
        raise ValueError(
            f"the annotation of {what} cannot be resolved: {error}. Define or import that name at "
            "the top level of the module, outside 'if TYPE_CHECKING'."
        ) from None


def _opened(annotation: Any) -> tuple[Any, list[Any]]:
    """The type and its metadata. Pydantic ignores a default or an alias inside a `type` alias."""
    if get_origin(opened := unaliased(annotation)) is not Annotated:
        return annotation, []
    inner, *outer = get_args(opened)
    base, metadata = _opened(inner)
    return base, [*metadata, *outer]


def _is_model(annotation: Any) -> bool:
    base = bare(annotation)
    return _validates_itself(base) or (isinstance(base, type) and issubclass(base, BaseModel))


def _validates_itself(annotation: Any) -> bool:
    return _is_form(annotation) or _is_serializer(annotation)


def _is_form(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseForm)


def _is_row(annotation: Any) -> bool:
    is_model = isinstance(annotation, type) and issubclass(annotation, Model)
    return is_model and not hasattr(annotation, "__get_pydantic_core_schema__")


def _is_serializer(annotation: Any) -> bool:
    # No class can be a serializer before their module is loaded, and loading it is slow.
    module = sys.modules.get("rest_framework.serializers")
    return bool(
        module and isinstance(annotation, type) and issubclass(annotation, module.BaseSerializer)
    )


def _is_from_django(annotation: Any) -> bool:
    return annotation is UploadedFile or _validates_itself(annotation) or _is_row(annotation)


def _validated(annotation: Any) -> Any:
    """With each form, serializer, Django model and file as a type that pydantic can validate."""
    if not mentions(annotation, _is_from_django):
        return annotation
    annotation = unaliased(annotation)
    if annotation is UploadedFile:
        return _file_argument()
    if _is_row(annotation):  # By name, as sources/ is a later layer.
        return import_string("mcp_tools.sources.relations.row_argument")(annotation)
    if _is_form(annotation):
        return form_argument(annotation)
    if _is_serializer(annotation):
        # By name, as drf/ is a later layer, and needs an extra.
        return import_string("mcp_tools.drf.values.serializer_argument")(annotation)
    origin, arguments = get_origin(annotation), tuple(map(_validated, get_args(annotation)))
    return (Union if origin is types.UnionType else origin)[arguments]


class Signature:
    """The contract that a function's signature and docstring state."""

    hides_arguments = False

    def __init__(self, func: Callable[..., Any], source: Any, raw_schema: JSON | None) -> None:
        """`raw_schema` is an input schema that was written by hand."""
        if introspection.yields(func):
            raise ValueError("a handler cannot yield. Return a value, and use ctx.progress().")
        self._func, self._raw_schema = func, raw_schema
        signature = introspection.signature_of(func)
        self.docstring = inspect.cleandoc(introspection.docstring_of(func) or "")
        self.returns = Returns(resolved(signature.return_annotation, source, "the return value"))
        self.output_schema = self.returns.schema
        self.tool_result = self.returns.tool_result

        parameters = Parameters(signature, source, needs_types=raw_schema is None)
        self._parameters = parameters
        self._is_open = bool(parameters.sole_model) or parameters.has_kwargs
        self._reserved: set[str] = set()  # What **kwargs would otherwise let a caller overrule.
        if parameters.has_kwargs:
            self._reserved = {*introspection.frozen_names(func), *parameters.contexts}
        self._adapter, self._schema, self.description = _described(parameters, self.docstring)

        self.accepted_schema = raw_schema or self._schema  # With aliases, which are not published.
        self.is_recursive = "$defs" in (self.output_schema or {})
        if raw_schema is None:
            self.input_schema = published_input(self._schema)
            self.is_recursive |= "$defs" in self.input_schema
        else:
            self._check_raw = raw_validator(raw_schema)
            self.input_schema = published_input(raw_schema, is_python=False)
            self.description = self.docstring  # A raw schema takes no text from it.
        self._check_input_schema()

    def bind(self, arguments: JSON, context: Context) -> Bound:
        """Raises InvalidArguments."""
        values, parameters = self._validate(arguments, context), self._parameters
        keywords = {parameters.sole_model: values} if parameters.sole_model else dict(values)
        for name in parameters.contexts:
            keywords[name] = context
        positional = [keywords.pop(name) for name in parameters.positional]

        def run() -> Any:
            return with_files(self._func(*positional, **keywords), context.request)

        if isinstance(values, BaseForm):
            return Bound(run, dict(values.cleaned_data))
        # A sole serializer holds its fields in validated_data. A sole model yields its own.
        return Bound(run, dict(getattr(values, "validated_data", values)))

    def _check_input_schema(self) -> None:
        if self.input_schema.get("type") != "object":
            raise ValueError('the input schema must have "type": "object".')
        lost = self.input_schema.get("properties", {}).keys() - self._schema.get("properties", {})
        if lost and not self._is_open:
            raise ValueError(f"input_schema has {min(lost)!r}. Add that parameter, or **kwargs.")

    def _validate(self, arguments: JSON, context: Context) -> Any:
        problems = [
            f"{name!r}: Unknown argument." for name in sorted(self._reserved & arguments.keys())
        ]
        if self._raw_schema is not None:
            tidier = Tidier(self._raw_schema, strict=not self._is_open)
            arguments = tidier.tidy(arguments)
            problems += tidier.problems
        tidier = Tidier(self._schema, strict=self._raw_schema is None)
        tidied = tidier.tidy(arguments)
        problems += tidier.problems
        try:
            values = self._adapter.validate_arguments(tidied, tidier.size, context)
        except ValidationError as error:
            told = {problem.partition(": ")[0] for problem in problems}
            more = [each for each in problems_of(error) if each.partition(": ")[0] not in told]
            raise refuse(problems + more) from None
        if self._raw_schema is not None:
            problems += self._check_raw(self._as_validated(arguments, values))
        if problems:
            raise refuse(problems)
        return values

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


def _described(parameters: Parameters, docstring: str) -> tuple[Adapter, JSON, str]:
    """The adapter, its schema with what the docstring says of each argument, and the other text."""
    if not parameters.sole_model:
        description, found = split_docstring(docstring, parameters.undescribed())
        adapter = parameters.adapter(found)
        return adapter, adapter.schema(), description
    adapter = parameters.adapter({})
    schema = adapter.schema()
    fields = schema.get("properties", {})
    names = [name for name, field in fields.items() if not field.get("description")]
    description, found = split_docstring(docstring, names)
    fields.update({name: described(fields[name], text) for name, text in found.items()})
    return adapter, schema, description


class Function:
    """A handler written in Python."""

    is_lazy = has_own_request = is_from_site = False

    def __init__(self, func: Callable[..., Any], input_schema: JSON | None = None) -> None:
        if not callable(func):
            raise DeclarationError(f"{func!r} is not a function. To choose a name, use name=...")
        self.func, self._input_schema = func, input_schema
        self.source = introspection.source_of(func)
        self.name: str = getattr(func, "__name__", self.source.__name__)
        self.location = f"{self.source.__module__}.{self.source.__qualname__}"
        self.is_async = iscoroutinefunction(func) or iscoroutinefunction(type(func).__call__)

    @functools.cached_property
    def contract(self) -> Signature:
        with blame(self.location):
            return Signature(self.func, self.source, self._input_schema)

    @property
    def summary(self) -> str:
        return self.contract.description

    def is_plainly_sound(self) -> bool:
        return False  # It was built at start-up, so there is nothing to spare.


class FunctionWithOwnPass(Function):
    """It asks about other tools, or runs them. Their site passes cannot be made inside another."""

    has_own_request = True
