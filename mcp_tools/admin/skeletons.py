"""What a list or a nested object should look like, for someone who has to type it as JSON."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from django.utils.translation import gettext as _

from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import ALL_TYPES, branches, choices_of, types_of

MAX_INLINE_CHOICES = 6  # The outline lists them all.


@dataclass(frozen=True)
class Part:
    path: str  # Such as "[].sku".
    kind: str
    is_required: bool
    choices: list[str]
    description: str


def skeleton(schema: Any, root: JSON, within: tuple[JSON, ...] = ()) -> Any:
    """Every field, with its default or else a blank. No number or choice is made up."""
    options = _options(schema, root)
    shape = options[0]
    if _fields(shape) and shape not in within:
        inner = (*within, shape)
        return {name: skeleton(each, root, inner) for name, each in _fields(shape).items()}
    if "array" in _types(shape):
        items = [each for each in _items(shape) if _options(each, root)[0] not in within]
        return [] if shape in within else [skeleton(each, root, (*within, shape)) for each in items]
    if isinstance(schema, dict) and "default" in schema:
        return schema["default"]
    if len(choices := _choices(options)) == 1:
        return choices[0]
    if choices:
        more = ["…"] if len(choices) > MAX_INLINE_CHOICES else []
        return " | ".join([*map(str, choices[:MAX_INLINE_CHOICES]), *more])
    if _types(shape) == {"object"} and not _fields(shape):
        return {}
    return "" if _types(shape) == {"string"} else None


def outline(
    schema: Any, root: JSON, path: str = "", within: tuple[JSON, ...] = ()
) -> Iterator[Part]:
    """The fields at any depth, in each alternative. One that holds itself is opened once."""
    shapes = [shape for shape in _options(schema, root) if shape not in within]
    objects = list(filter(_fields, shapes))
    for shape in shapes:
        if len(objects) > 1 and shape in objects:
            place = {"number": objects.index(shape) + 1, "count": len(objects)}
            kind = _("alternative %(number)d of %(count)d") % place
            yield Part(path, kind, False, [], shape.get("description", ""))
        for name, each in _fields(shape).items():
            inner = f"{path}.{name}" if path else name
            yield _part(inner, each, root, name in shape.get("required", ()))
            yield from outline(each, root, inner, (*within, shape))
        for index, each in enumerate(_items(shape)):
            inner = f"{path}[{index if 'prefixItems' in shape else ''}]"
            if not any(map(_fields, _options(each, root))):
                yield _part(inner, each, root, False)
            yield from outline(each, root, inner, (*within, shape))


def _part(path: str, schema: Any, root: JSON, is_required: bool) -> Part:
    options = _options(schema, root)
    kinds = {each.get("format", name) for each in options for name in _types(each)}
    choices = [json.dumps(value, ensure_ascii=False) for value in _choices(options)]
    description = schema.get("description", "") if isinstance(schema, dict) else ""
    return Part(path, ", ".join(sorted(kinds)), is_required, choices, description)


def _options(schema: Any, root: JSON) -> list[JSON]:
    return [each for each in branches(schema, root) if types_of(each) != {"null"}] or [{}]


def _types(shape: JSON) -> frozenset[str]:
    """Those that it names, apart from null."""
    return frozenset() if types_of(shape) == ALL_TYPES else types_of(shape) - {"null"}


def _fields(shape: JSON) -> JSON:
    fields: JSON = shape.get("properties", {})
    return fields


def _items(shape: JSON) -> list[Any]:
    return shape.get("prefixItems") or ([shape["items"]] if shape.get("items") else [])


def _choices(options: list[JSON]) -> list[Any]:
    options = [each for option in options for each in (option, *option.get("oneOf", ()))]
    return [value for each in options for value in choices_of(each) if value is not None]
