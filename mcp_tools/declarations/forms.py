"""The flat forms that clients can show. An answer is validated by the full schema."""

import math
from functools import cache
from itertools import chain
from typing import Any

from pydantic import BaseModel

from mcp_tools.declarations.adapters import adapter_for
from mcp_tools.declarations.schemas import published_input
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import branches, choices_of, inclusive, types_of

CONFIRM = "confirm"
YES_OR_NO: JSON = {
    "type": "object",
    "properties": {CONFIRM: {"type": "boolean", "title": "Confirm"}},
    "required": [CONFIRM],
}

_FORMATS = {"date", "date-time", "email", "uri"}
_FIELD_KEYWORDS = {
    "default",
    "description",
    "items",
    "maximum",
    "maxItems",
    "maxLength",
    "minimum",
    "minItems",
    "minLength",
}


def says_yes(content: JSON) -> bool:
    """Whether an accepted YES_OR_NO form agrees. Raises ValueError."""
    answer: bool = adapter_for(bool).validate_result(content.get(CONFIRM, True))
    return answer


@cache
def form_of_model(model: type[BaseModel]) -> JSON:
    schema = published_input(adapter_for(model).schema())
    titles = {field.alias or name: field.title for name, field in model.model_fields.items()}
    fields = {}
    for name, node in schema["properties"].items():
        title = str(titles.get(name) or "") or name.replace("_", " ").capitalize()
        option = _shown_option(node, schema, f"{model.__name__}.{name}")
        fields[name] = {**_field(node, option), "title": title}
    return {"type": "object", "properties": fields, "required": schema.get("required", [])}


def form_of_schema(schema: JSON) -> JSON:
    """A form that was written by hand stays as it is, as far as clients can show it."""
    form = published_input(schema, is_python=False)
    fields = {}
    for name, node in form["properties"].items():
        option = _shown_option(node, form, f"The field {name!r}")
        is_plain = isinstance(node.get("type"), str)
        fields[name] = inclusive(node) if is_plain else _field(node, option)
        if "title" in node:
            fields[name]["title"] = node["title"]
    return {**form, "properties": fields}


def _shown_option(node: Any, root: JSON, label: str) -> JSON:
    """The first alternative of a field that a form can show."""
    for option in branches(node, root):
        types = types_of(option) - {"null"}
        if not types or "object" in types:
            continue
        if "array" not in types:
            return option
        choices = [choices_of(item) for item in branches(option.get("items"), root)]
        if all(choices):
            return {**option, "items": {"enum": list(chain.from_iterable(choices))}}
    raise TypeError(
        f"{label} cannot be asked for in a form. Use text, a number, a boolean, a choice or a "
        "list of choices."
    )


def _field(node: JSON, option: JSON) -> JSON:
    kind = min(types_of(option) - {"null"})
    node = inclusive({**option, **node, "type": kind})
    field = {k: v for k, v in node.items() if k in _FIELD_KEYWORDS and v is not None}
    field["type"] = kind
    choices = [choice for choice in choices_of(option) if choice is not None]
    if choices and kind != "boolean":  # A form's choices are always text.
        field.update(type="string", enum=[str(choice) for choice in choices])
        if "default" in field:
            field["default"] = str(field["default"])
    if kind == "array":
        field["items"] = {"type": "string", "enum": list(map(str, option["items"]["enum"]))}
        if "default" in field:
            field["default"] = list(map(str, field["default"]))
    if kind == "number" and isinstance(field.get("default"), str):  # A Decimal.
        default = float(field.pop("default"))
        if math.isfinite(default):
            field["default"] = default
    if option.get("format") in _FORMATS:
        field["format"] = option["format"]
    return field
