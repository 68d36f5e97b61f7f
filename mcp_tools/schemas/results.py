"""Django's values, text, data and content blocks, as a CallToolResult for the latest revision."""

import copy
import dataclasses
import datetime
import types
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, MappingView, Sequence
from contextlib import suppress
from enum import Enum
from functools import cache
from typing import Any, Literal, Union, cast, get_args, get_origin, get_type_hints

from django.core.exceptions import ObjectDoesNotExist
from django.core.paginator import Page
from django.db.models import Manager, Model, QuerySet
from django.db.models.fields.files import FieldFile
from django.db.models.query import RawQuerySet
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
from mcp_tools.files.results import ReturnedFile
from mcp_tools.protocol import JSON, wire_types
from mcp_tools.schemas.adapters import Binary, adapter_for
from mcp_tools.schemas.introspection import bare
from mcp_tools.schemas.json_schema import is_finite, raw_validator

_MISSING = object()
_WHOLE = "__all__"  # In place of a field's name: the instance itself.
_SCALARS = frozenset({str, int, float, bool, type(None), datetime.date, datetime.datetime})


def is_shape(annotation: Any) -> bool:
    """Whether this is a type with named fields."""
    return isinstance(annotation, type) and (
        (issubclass(annotation, BaseModel) and not issubclass(annotation, RootModel))
        or dataclasses.is_dataclass(annotation)
        or is_typeddict(annotation)
    )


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


def read(value: Any, annotation: Any) -> Any:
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
        return {key: read(each, hints.get(key, item)) for key, each in value.items()}
    if isinstance(value, list | Iterator | Page):
        return [read(each, item) for each in value]
    if type(value) is tuple:
        return tuple(map(read, value, _item_types(annotation, len(value), item)))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value, shape = copy.copy(value), cast(Any, type(value))
        for name, hint in _hints(shape).items():
            object.__setattr__(value, name, read(getattr(value, name), hint))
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
                data[name] = value if name in raw else read(value, hint)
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
    if is_shape(annotation):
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


def as_text(value: Any) -> str | None:
    """The value, if it is text."""
    if isinstance(value, Enum):
        value = value.value
    return str(value) if isinstance(value, str | Promise) else None


def jsonable(value: Any, fallback: Callable[[Any], Any] = simpler) -> Any:
    if isinstance(value, BaseModel):  # Its own serializer would take neither bytes nor lazy text.
        return adapter_for(type(value)).dump(value, fallback=fallback)
    if type(value) is list and value and isinstance(value[0], BaseModel):
        return [jsonable(item, fallback) for item in value]
    return to_jsonable_python(value, by_alias=True, fallback=fallback, bytes_mode="base64")


def json_text(data: Any) -> str:
    return to_json(data, inf_nan_mode="strings").decode()


def text_result(text: str) -> JSON:
    return _with_wrapped_text({"content": [text_block(text)]})


def blocks_result(items: Iterable[Any]) -> JSON:
    return _with_wrapped_text({"content": [content_block(item) for item in items]})


def data_result(data: Any) -> JSON:
    text = json_text(data)
    if ("NaN" in text or "Infinity" in text) and not is_finite(data):
        if isinstance(data, dict):
            raise TypeError("Structured content cannot hold NaN or an infinity. Return None.")
        data = from_json(text)  # Which has them as text.
    structured = data if isinstance(data, dict) else {"result": data}
    return {"content": [text_block(text)], "structuredContent": structured}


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


def error_result(message: str) -> JSON:
    return {"content": [{"type": "text", "text": _encodable(message)}], "isError": True}


def content_block(item: Any) -> JSON:
    if isinstance(item, wire_types.ContentBlock):
        block = wire(item)
        within_limit(block.get("resource", block).get("text", ""))
        return block
    if isinstance(item, ReturnedFile):
        return item.block()
    text = as_text(item)
    return text_block(json_text(jsonable(item)) if text is None else text)


def wire(model: BaseModel) -> JSON:
    """An mcp_types model as JSON, less the fields that the server itself sets by revision."""
    return model.model_dump(
        mode="json",
        by_alias=True,
        exclude_none=True,
        exclude={"result_type", "ttl_ms", "cache_scope"},
        fallback=simpler,
    )


def within_limit(text: str) -> str:
    limit = get_settings().MAX_TEXT_LENGTH
    if len(text) > limit:
        raise ToolError(
            f"The result has {len(text):,} characters, and the limit is {limit:,}. "
            "Narrow the request, with a filter or a limit."
        )
    return _encodable(text)


def _encodable(text: str) -> str:
    """With the replacement character for half a surrogate pair, which UTF-8 cannot carry."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def ready_result(value: "wire_types.CallToolResult") -> JSON:
    result = {**wire(value), "content": [content_block(block) for block in value.content]}
    if not result["content"] and "structuredContent" in result:
        # Otherwise a revision without structured content would be sent nothing at all.
        result["content"] = [text_block(json_text(result["structuredContent"]))]
    return result if value.is_error else _with_wrapped_text(result)


def text_block(text: str) -> JSON:
    return {"type": "text", "text": within_limit(text)}


def _with_wrapped_text(result: JSON) -> JSON:
    """Without structured content, Gemini CLI parses the text into it, and rejects a non-object."""
    text = result["content"][0].get("text") if result["content"] else None
    if text and "structuredContent" not in result and not text.lstrip().startswith("{"):
        with suppress(ValueError):
            from_json(text, allow_inf_nan=False)
            return {**result, "structuredContent": {"result": text}}
    return result
