"""A Python callable, read as a contract: its description, its input and its result."""

import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple, Protocol, Union, get_args, get_origin, get_type_hints

from asgiref.sync import iscoroutinefunction
from django.utils.module_loading import import_string
from pydantic import BaseModel, Field, PydanticUserError, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import to_json

from mcp_tools.declarations.arguments import Tidier, problems_of, refuse
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.docstrings import split_docstring
from mcp_tools.declarations.results import Returns
from mcp_tools.declarations.schemas import raw_validator, readable, schema_of, typed_dict
from mcp_tools.exceptions import DeclarationError
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import branches


class Bound(NamedTuple):
    """A handler with its arguments validated, and ready to run."""

    run: Callable[[], Any]
    arguments: Mapping[str, Any]  # As the handler gets them, for call middleware to read.


class Contract(Protocol):
    """What the server needs from whatever stands behind a tool."""

    @property
    def description(self) -> str: ...
    @property
    def input_schema(self) -> JSON: ...
    @property
    def output_schema(self) -> JSON | None: ...
    @property
    def is_recursive(self) -> bool: ...
    @property
    def hides_arguments(self) -> bool:
        """Whether it takes arguments that could not be found out, and so are not published."""

    def bind(self, arguments: JSON, context: Context) -> Bound: ...
    def tool_result(self, value: Any) -> JSON: ...


class Handler(Protocol):
    """A contract that is yet to be built, which can be costly."""

    @property
    def location(self) -> str: ...
    @property
    def is_async(self) -> bool: ...
    @property
    def is_lazy(self) -> bool:
        """Whether the contract waits for its first use, instead of being built at start-up."""

    @property
    def contract(self) -> Contract: ...
    def is_plainly_sound(self) -> bool:
        """Whether the system checks can spare themselves building the contract."""


class Function:
    """A handler written in Python."""

    is_lazy = False

    def __init__(self, func: Callable[..., Any], input_schema: JSON | None = None) -> None:
        if not callable(func):
            raise DeclarationError(f"{func!r} is not a function. To choose a name, use name=...")
        self.func, self._input_schema = func, input_schema
        self.source = _source(func)
        self.name: str = getattr(func, "__name__", self.source.__name__)
        self.location = f"{self.source.__module__}.{self.source.__qualname__}"
        self.is_async = iscoroutinefunction(func) or iscoroutinefunction(type(func).__call__)

    @functools.cached_property
    def contract(self) -> "Signature":
        with blame(self.location):
            return Signature(self.func, self.source, self._input_schema)

    def is_plainly_sound(self) -> bool:
        return False  # It was built at start-up, so there is nothing to spare.


@contextmanager
def blame(location: str) -> Iterator[None]:
    """Report a mistake in a declaration with the place where it was made."""
    try:
        yield
    except ValueError as error:
        raise DeclarationError(f"{location}: {error}") from error
    except PydanticUserError as error:
        raise DeclarationError(
            f"{location}: an annotation has no JSON form. Use plain types and pydantic models, "
            f"and take a Django instance by its id. ({error.message.splitlines()[0]})"
        ) from error
    except DeclarationError:
        raise
    except Exception as error:
        raise DeclarationError(f"{location}: reading it raised {error!r}.") from error


class Signature:
    """The contract that a function's signature and docstring state."""

    hides_arguments = False

    def __init__(self, func: Callable[..., Any], source: Any, raw_schema: JSON | None) -> None:
        if inspect.isgeneratorfunction(source) or inspect.isasyncgenfunction(source):
            raise ValueError("a handler cannot yield. Return a value, and use ctx.progress().")
        self._func = func
        signature = inspect.signature(func)
        self.description, descriptions = split_docstring(_docstring(func, source))
        self.returns = Returns(_resolve(signature.return_annotation, source, "the return value"))
        self.output_schema = self.returns.schema
        self.tool_result = self.returns.tool_result

        self._contexts: list[str] = []
        self._positional: list[str] = []
        fields, extras = self._read_parameters(signature, source, raw_schema is not None)
        # With one model as its only argument, the model's own fields are the arguments.
        (name, annotation), *others = fields.items() or [("", None)]
        self._model = name if not others and extras is None and _is_model(annotation) else None
        if self._model:
            self._adapter = TypeAdapter(_validated(annotation))
        else:
            self._adapter = _adapter(fields, extras, signature, descriptions)

        self._check_raw = None if raw_schema is None else raw_validator(raw_schema)
        self.input_schema = schema_of(self._adapter) if raw_schema is None else raw_schema
        if self.input_schema.get("type") != "object":
            raise ValueError('the input schema must have "type": "object".')
        if raw_schema and not (self._model or extras):
            taken = schema_of(self._adapter)["properties"]
            if lost := raw_schema.get("properties", {}).keys() - taken.keys():
                raise ValueError(
                    f"input_schema has {min(lost)!r}. Add that parameter, or **kwargs."
                )
        self._strict = raw_schema is None or not (self._model or extras)
        generated = (self.output_schema, self.input_schema if raw_schema is None else None)
        self.is_recursive = any("$defs" in schema for schema in generated if schema)

    def bind(self, arguments: JSON, context: Context) -> Bound:
        """Raises InvalidArguments."""
        tidier = Tidier(self.input_schema, strict=self._strict)
        arguments, problems = tidier.tidy(arguments), tidier.problems
        try:
            # JSON mode, so that a strict model still takes a date as text.
            values = self._adapter.validate_json(to_json(arguments), context=context)
        except ValidationError as error:
            raise refuse(problems + problems_of(error)) from None
        if self._check_raw:
            problems += self._check_raw(self._as_validated(arguments, values))
        if problems:
            raise refuse(problems)
        keywords = {self._model: values} if self._model else dict(values)
        for name in self._contexts:
            keywords[name] = context
        run = functools.partial(self._func, *map(keywords.pop, self._positional), **keywords)
        # A sole serializer holds its fields in validated_data. A sole model yields its own.
        return Bound(run, dict(getattr(values, "validated_data", values)))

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
        frozen = self._func.keywords if isinstance(self._func, functools.partial) else {}
        for name, parameter in signature.parameters.items():
            if name in frozen:
                continue
            annotation = _resolve(parameter.annotation, source, f"parameter {name!r}")
            if parameter.kind is parameter.VAR_POSITIONAL:
                raise ValueError(f"a model cannot fill *{name}. Take a list: '{name}: list[str]'.")
            if parameter.kind is parameter.POSITIONAL_ONLY:
                self._positional.append(name)
            if parameter.kind is parameter.VAR_KEYWORD:
                extras = annotation
            elif annotation is Context or Context in get_args(annotation):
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
) -> TypeAdapter[Any]:
    # A TypedDict, unlike a model, takes any name: "schema", "model_config" or "_private".
    annotations = {}
    for name, annotation in fields.items():
        annotation = _validated(annotation)
        base, *metadata = get_args(annotation) if _is_annotated(annotation) else (annotation,)
        default = signature.parameters[name].default
        if default is None:
            base = base | None
        if default is not inspect.Parameter.empty:
            metadata.append(default if isinstance(default, FieldInfo) else Field(default))
        # First in line, so that a Field() with a description of its own wins.
        described = Field(description=descriptions[name]) if name in descriptions else Field()
        annotations[name] = Annotated[(base, described, *metadata)]
    return TypeAdapter(typed_dict("Arguments", annotations, extras=extras))


def _source(func: Any) -> Any:
    """The plain function under any partials, decorators and callable objects."""
    func = inspect.unwrap(func)
    if isinstance(func, functools.partial):
        return _source(func.func)
    return func if hasattr(func, "__qualname__") else inspect.unwrap(type(func).__call__)


def _docstring(func: Any, source: Any) -> str | None:
    own = None if isinstance(func, functools.partial) else func.__doc__
    return own if inspect.isroutine(func) and own else source.__doc__ or own


def _resolve(annotation: Any, source: Any, what: str) -> Any:
    if annotation is inspect.Signature.empty:
        return Any
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    try:
        hints = get_type_hints(holder, getattr(source, "__globals__", {}), include_extras=True)
    except NameError as error:
        raise ValueError(
            f"the annotation of {what} cannot be resolved: {error}. Define or import that name at "
            "the top level of the module, outside 'if TYPE_CHECKING'."
        ) from None
    return readable(hints["value"])


def _is_annotated(annotation: Any) -> bool:
    return get_origin(annotation) is Annotated


def _is_model(annotation: Any) -> bool:
    base = get_args(annotation)[0] if _is_annotated(annotation) else annotation
    return _is_serializer(base) or (isinstance(base, type) and issubclass(base, BaseModel))


def _is_serializer(annotation: Any) -> bool:
    # No class can be a serializer before their module is loaded, and loading it is slow.
    module = sys.modules.get("rest_framework.serializers")
    return bool(
        module and isinstance(annotation, type) and issubclass(annotation, module.BaseSerializer)
    )


def _validated(annotation: Any) -> Any:
    if _is_serializer(annotation):
        return import_string("mcp_tools.drf.arguments.serializer_argument")(annotation)
    if get_origin(annotation) in (Union, types.UnionType):
        return functools.reduce(operator.or_, map(_validated, get_args(annotation)))
    return annotation
