"""What a handler returned, as a CallToolResult for the latest revision.

A model instance shows only the fields that the return annotation declares, and a result that does
not fit its published schema is an error.
"""

import copy
import dataclasses
import datetime
import inspect
import types
from collections.abc import (
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    MappingView,
    Sequence,
)
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from enum import Enum
from functools import cache
from types import GenericAlias, UnionType
from typing import Any, Literal, Union, cast, get_args, get_origin, get_type_hints

from django.core.exceptions import ObjectDoesNotExist
from django.core.files import File
from django.core.paginator import Page
from django.db.models import Manager, Model, QuerySet
from django.db.models.fields.files import FieldFile
from django.db.models.query import RawQuerySet
from django.http import HttpRequest, HttpResponseBase
from django.utils.functional import LazyObject, Promise
from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    RootModel,
    ValidationError,
)
from pydantic_core import from_json, to_json, to_jsonable_python
from typing_extensions import is_typeddict

from mcp_tools.conf import get_settings
from mcp_tools.exceptions import ToolError
from mcp_tools.files import ReturnedFile, is_file
from mcp_tools.protocol import JSON, wire_types
from mcp_tools.schemas.errors import Path
from mcp_tools.schemas.introspection import bare, mentions, readable
from mcp_tools.schemas.json_schema import is_finite, published_output, raw_validator
from mcp_tools.schemas.type_adapter import Adapter, Binary, adapter_for

_MISSING = object()
_WHOLE = "__all__"  # In place of a field's name: the instance itself.
_SCALARS = frozenset({str, int, float, bool, type(None), datetime.date, datetime.datetime})
_PLAIN = frozenset({bool, dict, float, int, str, type(None)})


# Any value as JSON data


def simpler(value: Any) -> Any:
    """The fallback for a value that pydantic cannot encode."""
    if isinstance(value, Promise):
        return str(value)
    if isinstance(value, Binary):
        return value.base64
    if isinstance(value, QuerySet | RawQuerySet):
        return rows_of(value)
    if isinstance(value, FieldFile):
        return value.url if value else None
    if isinstance(value, Model):
        raise TypeError(
            f"A {value._meta.label} instance was returned with no declared shape. Annotate the "
            "return type with a pydantic model that lists the fields to show, or use .values()."
        )
    if isinstance(value, memoryview):  # A BinaryField, on PostgreSQL.
        return bytes(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, MappingView | Page | range):
        return list(value)  # type: ignore[arg-type]
    raise TypeError(f"A {type(value).__name__} cannot be encoded as JSON.")


def jsonable(value: Any, fallback: Callable[[Any], Any] = simpler) -> Any:
    if isinstance(value, BaseModel):  # Its own serializer would take neither bytes nor lazy text.
        return adapter_for(type(value)).dump(value, fallback=fallback)
    if type(value) is list and value and isinstance(value[0], BaseModel):
        return [jsonable(item, fallback) for item in value]
    return to_jsonable_python(value, by_alias=True, fallback=fallback, bytes_mode="base64")


def json_text(data: Any) -> str:
    return to_json(data, inf_nan_mode="strings").decode()


def as_text(value: Any) -> str | None:
    """The value, if it is text."""
    if isinstance(value, Enum):
        value = value.value
    return str(value) if isinstance(value, str | Promise) else None


def rows_of(rows: Any) -> list[Any]:
    """Every row of a queryset, unless there are too many. One extra row is all it fetches."""
    limit = get_settings().MAX_ROWS
    found = list(rows[: limit + 1])
    if len(found) > limit:
        raise too_many_rows()
    return found


def too_many_rows() -> ToolError:
    return ToolError(
        f"The result has more than {get_settings().MAX_ROWS:,} rows. "
        "Narrow the request, with a filter or a limit."
    )


# A function's return annotation


class Returns:
    """A handler's return annotation: the schema it promises, and how values are read."""

    def __init__(self, annotation: Any = Any) -> None:
        self.annotation = readable(annotation)
        if get_origin(kind := bare(self.annotation)) is Iterator:  # Pydantic has no such type.
            self.annotation = GenericAlias(list, get_args(kind) or Any)
        self.schema: JSON | None = None
        self._adapter: Adapter | None = None
        # A queryset may well be one of .values().
        if mentions(self.annotation, _is_model, skipping=QuerySet):
            raise ValueError(
                "a Django instance has no declared shape. Annotate the result with a pydantic "
                "model that lists the fields to show."
            )
        if mentions(self.annotation, _has_fields) and not mentions(self.annotation, _is_wire_type):
            self._adapter = Adapter(_without_files(self.annotation))
            schema = published_output(self._adapter.schema("serialization"))
            is_promised = schema.get("type") == "object" and not mentions(self.annotation, _is_file)
            self.schema = schema if is_promised else None

    def data(self, value: Any, fallback: Callable[[Any], Any] = simpler) -> Any:
        """The value as plain JSON data."""
        if self._adapter is None:
            return jsonable(value, fallback)
        try:
            value = _read(value, self.annotation)
            value = self._adapter.validate_result(value, by_name=True)
        except ValidationError as error:
            # Not the model's mistake, so it must not look like one.
            raise TypeError(f"The result does not fit the return annotation: {error}") from None
        return self._adapter.dump(
            value, is_promised=self.schema is not None, fallback=fallback, warnings="error"
        )

    def tool_result(self, value: Any) -> JSON:
        if isinstance(value, wire_types.CallToolResult):
            if self.schema and not value.is_error:  # Raises if it breaks the output schema.
                self.data(value.structured_content)
            return ready_result(value)
        if self.schema is None:
            if type(value) in (int, bool):
                return data_result(value)
            if (text := as_text(value)) is not None:
                return text_result(text)
            if value is None and bare(self.annotation) in (None, type(None)):
                return text_result("Done.")
            items = value if isinstance(value, list | tuple) else [value]
            if any(isinstance(item, (wire_types.ContentBlock, ReturnedFile)) for item in items):
                return _blocks_result(items)
        return self._data_result(value)

    def _data_result(self, value: Any) -> JSON:
        encoded: set[str] = set()

        def fallback(part: Any) -> Any:
            if isinstance(part, Binary):
                encoded.add(part.base64)
            return simpler(part)

        data = self.data(value, fallback)
        if isinstance(data, dict) and self._adapter is None and not _is_shape(type(value)):
            result = {"content": [text_block(json_text(data))]}
        else:
            result = data_result(data)
        if encoded:  # Nothing in the data itself tells these from bytes that are text.
            places = ", ".join(".".join(map(str, path)) for path in _paths_to(encoded, data))
            result["content"].append(text_block(f"Binary, in URL-safe base64: {places}"))
        return result


def _paths_to(texts: set[str], data: Any, path: Path = ()) -> Iterator[Path]:
    if isinstance(data, dict | list):
        for step, item in data.items() if isinstance(data, dict) else enumerate(data):
            yield from _paths_to(texts, item, (*path, step))
    elif data in texts:
        yield path


def with_files(value: Any, request: HttpRequest) -> Any:
    """What a handler returned, with each file in it tied to the request that may link to it."""
    if type(value) in _PLAIN:
        return value
    if inspect.isawaitable(value):
        return _with_files_later(value, request)
    if isinstance(value, list | tuple) and any(map(is_file, value)):
        return [with_files(item, request) for item in value]
    if isinstance(value, HttpResponseBase) and value.status_code // 100 == 3:
        return f"See {value.get('Location')}"
    return ReturnedFile(value, request) if is_file(value) else value


async def _with_files_later(value: Awaitable[Any], request: HttpRequest) -> Any:
    return with_files(await value, request)


def _without_files(annotation: Any) -> Any:
    """A union of a shape and a file, less the file, which pydantic knows nothing of."""
    if not mentions(annotation, _is_file):
        return annotation
    others = tuple(each for each in get_args(bare(annotation)) if not mentions(each, _is_file))
    return Union[others] if get_origin(bare(annotation)) in (Union, UnionType) else Any  # noqa: UP007


def _is_shape(annotation: Any) -> bool:
    """Whether this is a type with named fields."""
    return isinstance(annotation, type) and (
        (issubclass(annotation, BaseModel) and not issubclass(annotation, RootModel))
        or dataclasses.is_dataclass(annotation)
        or is_typeddict(annotation)
    )


def _has_fields(kind: Any) -> bool:
    return _is_shape(kind) or (isinstance(kind, type) and issubclass(kind, RootModel))


def _is_model(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Model)


def _is_file(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, File | HttpResponseBase)


def _is_wire_type(kind: Any) -> bool:
    return str(getattr(kind, "__module__", "")).startswith("mcp_types")


# Model instances, read through the shape that is declared for them


def _read(value: Any, annotation: Any) -> Any:
    """The value with each instance, queryset and manager in it read as the annotation says."""
    if type(value) in _SCALARS or isinstance(value, BaseModel):
        return value
    if isinstance(value, Promise | FieldFile | memoryview):
        return simpler(value)
    if isinstance(value, Manager):
        value = value.all()
    if isinstance(value, QuerySet | RawQuerySet):
        value = rows_of(value)
    shapes, item = _parts(annotation)
    if isinstance(value, Model | LazyObject) and shapes:
        return _read_as_any(value, shapes)
    if isinstance(value, dict):
        hints = _hints(shapes[0]) if len(shapes) == 1 else {}
        return {key: _read(each, hints.get(key, item)) for key, each in value.items()}
    if isinstance(value, list | Iterator | Page):
        return [_read(each, item) for each in value]
    if type(value) is tuple:
        return tuple(map(_read, value, _item_types(annotation, len(value), item)))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value, shape = copy.copy(value), cast(Any, type(value))
        for name, hint in _hints(shape).items():
            object.__setattr__(value, name, _read(getattr(value, name), hint))
    return value


def _item_types(annotation: Any, length: int, item: Any) -> Sequence[Any]:
    arguments = get_args(annotation := bare(annotation))
    is_fixed = get_origin(annotation) is tuple and ... not in arguments and len(arguments) == length
    return arguments if is_fixed else [item] * length


def _read_as_any(instance: Any, shapes: list[Any]) -> Any:
    """Through the shape that fits, and of several that do, the one with the most fields."""
    if len(shapes) > 1:  # Before anything below the instance is read, once for each shape.
        shapes = [shape for shape in shapes if _has_tags(instance, shape)] or shapes[:1]
    *others, last = sorted(shapes, key=lambda shape: -len(_fields(shape)))
    for shape in others:
        with suppress(ValidationError):
            return _read_instance(instance, shape)
    return _read_instance(instance, last)


def _has_tags(instance: Any, shape: Any) -> bool:
    """Whether none of the shape's Literal fields rules the instance out."""
    raw = _converted_by_validators(shape)
    for name, hint, paths in _fields(shape):
        if get_origin(bare(hint)) is Literal and not raw & {name, _WHOLE}:
            tags = get_args(bare(hint))
            allowed = [_MISSING, *tags, *(getattr(tag, "value", tag) for tag in tags)]
            if _follow(instance, paths[0]) not in allowed:
                return False
    return True


def _read_instance(instance: Any, shape: Any) -> Any:
    data, raw = {}, _converted_by_validators(shape)
    if _WHOLE in raw:
        return adapter_for(shape).validate_columns(instance)
    if _reads_instances(shape):
        with suppress(ValidationError):  # Its validator may leave managers and files to us.
            return adapter_for(shape).validate_columns(instance, by_name=True)
    for name, hint, paths in _fields(shape):
        for path in paths:
            # If none leads anywhere, validation uses the default or names the field.
            if (value := _follow(instance, path)) is not _MISSING:
                data[name] = value if name in raw else _read(value, hint)
                break
    return adapter_for(shape).validate_columns(data, by_alias=False, by_name=True)


@cache
def _reads_instances(shape: Any) -> bool:
    """Whether a model has its own way to read an object, as a django-ninja schema does."""
    if not issubclass(shape, BaseModel) or not shape.model_config.get("from_attributes"):
        return False
    validators = shape.__pydantic_decorators__.model_validators.values()
    return any(each.info.mode == "wrap" for each in validators)


@cache
def _converted_by_validators(shape: Any) -> set[str]:
    """The fields that a model's own before-validators expect to get just as Django has them."""
    if not issubclass(shape, BaseModel):
        return set()
    decorators = shape.__pydantic_decorators__
    if any(each.info.mode == "before" for each in decorators.model_validators.values()):
        return {_WHOLE}
    names: set[str] = set()
    for validator in decorators.field_validators.values():
        if validator.info.mode != "after":
            names.update(validator.info.fields)
    for name, field in shape.model_fields.items():
        if any(isinstance(each, BeforeValidator) for each in field.metadata):
            names.add(name)
    return names


def _follow(value: Any, path: Sequence[Any]) -> Any:
    for step in path:
        if value is None:
            break
        try:
            value = value[step] if isinstance(value, dict | list) else getattr(value, step)
        except ObjectDoesNotExist:  # The reverse side of an unset one-to-one relation.
            return None
        except (AttributeError, LookupError):
            return _MISSING
    return value


@cache
def _hints(shape: Any) -> dict[str, Any]:
    if issubclass(shape, BaseModel):
        return {name: field.annotation for name, field in shape.model_fields.items()}
    hints = get_type_hints(shape, localns={shape.__name__: shape})
    if dataclasses.is_dataclass(shape):
        return {field.name: hints[field.name] for field in dataclasses.fields(shape)}
    return hints


@cache
def _fields(shape: Any) -> list[tuple[str, Any, list[list[Any]]]]:
    """Each field's name and type, and the attributes that its value may come from."""
    fields = []
    for name, hint in _hints(shape).items():
        alias = getattr(getattr(shape, "model_fields", {}).get(name), "validation_alias", None)
        aliases = alias.choices if isinstance(alias, AliasChoices) else filter(None, [alias])
        paths = [each.path if isinstance(each, AliasPath) else [each] for each in (*aliases, name)]
        fields.append((name, hint, paths))
    return fields


def _parts(annotation: Any) -> tuple[list[Any], Any]:
    """The shapes that an annotation allows, and the type of its items if it is a container."""
    annotation = bare(annotation)
    if _is_shape(annotation):
        return [annotation], Any
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Generator:
        return [], arguments[0]
    if origin in (Union, types.UnionType):
        parts = [_parts(argument) for argument in arguments]
        items = [item for _, item in parts if item is not Any]
        shapes = [shape for member_shapes, _ in parts for shape in member_shapes]
        return shapes, items[0] if items else Any
    if origin is tuple:
        return [], arguments[0] if arguments[1:] == (...,) else Any
    return [], arguments[-1] if arguments else Any


# Results and their blocks


def text_result(text: str) -> JSON:
    return _with_wrapped_text({"content": [text_block(text)]})


def data_result(data: Any) -> JSON:
    text = json_text(data)
    if ("NaN" in text or "Infinity" in text) and not is_finite(data):
        if isinstance(data, dict):
            raise TypeError("Structured content cannot hold NaN or an infinity. Return None.")
        data = from_json(text)  # Which has them as text.
    structured = data if isinstance(data, dict) else {"result": data}
    return {"content": [text_block(text)], "structuredContent": structured}


def _blocks_result(items: Iterable[Any]) -> JSON:
    return _with_wrapped_text({"content": [content_block(item) for item in items]})


def ready_result(value: "wire_types.CallToolResult") -> JSON:
    result = {**wire(value), "content": [content_block(block) for block in value.content]}
    if not result["content"] and "structuredContent" in result:
        # Otherwise a revision without structured content would be sent nothing at all.
        result["content"] = [text_block(json_text(result["structuredContent"]))]
    return result if value.is_error else _with_wrapped_text(result)


def error_result(message: str) -> JSON:
    return {"content": [{"type": "text", "text": _encodable(message)}], "isError": True}


def with_notice(result: JSON, notice: str, output_schema: JSON | None = None) -> JSON:
    """With a further block of text. It is a field too, as some clients show only the data."""
    result = {**result, "content": [*result["content"], text_block(notice)]}
    if isinstance(data := result.get("structuredContent"), dict):
        name = "notice"
        while name in data:
            name = f"mcp_{name}"
        noticed = {**data, name: notice}
        if not (output_schema and raw_validator(output_schema)(noticed)):
            result["structuredContent"] = noticed
    return result


def with_field(result: JSON, name: str, value: Any, output_schema: JSON | None = None) -> JSON:
    """With more to say in its JSON object. Where that has no room for it, it is a notice."""
    addition, (first, *others) = json_text({name: value}), result["content"] or [{}]
    text, data = first.get("text", "").strip(), result.get("structuredContent")
    with suppress(ValueError):
        shown = from_json(text)
        is_refused = output_schema and raw_validator(output_schema)({**(data or {}), name: value})
        if isinstance(shown, dict) and shown and name not in shown and not is_refused:
            # Joined as text, so that no number is read and written again.
            content = [{**first, "text": f"{text[:-1]},{addition[1:]}"}, *others]
            structured = {"structuredContent": {**data, name: value}} if data else {}
            return {**result, "content": content, **structured}
    return with_notice(result, addition, output_schema)


def _with_wrapped_text(result: JSON) -> JSON:
    """Without structured content, Gemini CLI parses the text into it, and rejects a non-object."""
    text = result["content"][0].get("text") if result["content"] else None
    if text and "structuredContent" not in result and not text.lstrip().startswith("{"):
        with suppress(ValueError):
            from_json(text, allow_inf_nan=False)
            return {**result, "structuredContent": {"result": text}}
    return result


def content_block(item: Any) -> JSON:
    if isinstance(item, wire_types.ContentBlock):
        block = wire(item)
        within_limit(block.get("resource", block).get("text", ""))
        return block
    if isinstance(item, ReturnedFile):
        return item.block()
    text = as_text(item)
    return text_block(json_text(jsonable(item)) if text is None else text)


def text_block(text: str) -> JSON:
    return {"type": "text", "text": within_limit(text)}


def wire(model: BaseModel) -> JSON:
    """An mcp_types model as JSON, less the fields that the server itself sets by revision."""
    return model.model_dump(
        mode="json",
        by_alias=True,
        exclude_none=True,
        exclude={"result_type", "ttl_ms", "cache_scope"},
        fallback=simpler,
    )


_is_limited = ContextVar("is_limited", default=True)


@contextmanager
def unlimited() -> Iterator[None]:
    """For a result of which only a part may be sent. That part must then be within_limit()."""
    token = _is_limited.set(False)
    try:
        yield
    finally:
        _is_limited.reset(token)


def within_limit(text: str, means: str = "a filter or a limit") -> str:
    limit = get_settings().MAX_TEXT_LENGTH
    if len(text) > limit and _is_limited.get():
        raise ToolError(
            f"The result has {len(text):,} characters, and the limit is {limit:,}. "
            f"Narrow the request, with {means}."
        )
    return _encodable(text)


def _encodable(text: str) -> str:
    """With the replacement character for half a surrogate pair, which UTF-8 cannot carry."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
