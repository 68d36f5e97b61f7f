"""What a handler can ask of the client, the forms that clients can show, and reading each reply."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from hashlib import sha256
from itertools import chain
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel

from mcp_tools.exceptions import InvalidArguments
from mcp_tools.protocol import JSON, wire_types
from mcp_tools.protocol.schemas import branches, choices_of, inclusive, types_of
from mcp_tools.schemas.arguments import Tidier
from mcp_tools.schemas.json_schema import published_input, raw_validator
from mcp_tools.schemas.results import jsonable
from mcp_tools.schemas.type_adapter import adapter_for

CONFIRM = "confirm"
# Sent for a form with no fields, which some clients accept by themselves, with nobody looking.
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


T = TypeVar("T")

_EMPTY_FORM: JSON = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class Answer(Generic[T]):
    """The user's reply to ctx.ask(). It is true only if they accepted."""

    action: Literal["accept", "decline", "cancel"]
    data: T

    @property
    def accepted(self) -> bool:
        return self.action == "accept"

    def __bool__(self) -> bool:
        return self.accepted


@dataclass(frozen=True)
class Question:
    method: str
    params: JSON
    # Turns the client's result into the handler's. Raises ValueError if it is not valid.
    read: Callable[[JSON], Any]
    gist: str = ""  # What an answer is for, if the message has parts that may change meanwhile.

    @cached_property
    def digest(self) -> str:
        params = {**self.params, "message": self.gist} if self.gist else self.params
        asked = json.dumps([self.method, params], sort_keys=True)
        return sha256(asked.encode()).hexdigest()[:24]


class Pending(BaseException):
    """Unwinds a handler that needs answers. It runs again from the top once they arrive.

    Not an Exception, so that a handler's own `except Exception` cannot swallow it.
    """

    def __init__(self, questions: dict[str, Question]) -> None:
        self.questions = questions


def form_question(message: str, schema: type[BaseModel] | JSON | None) -> Question:
    if isinstance(schema, type):
        form = form_of_model(schema)
    else:
        schema = None if schema is None else {**_EMPTY_FORM, **jsonable(schema)}
        form = form_of_schema(schema or _EMPTY_FORM)
    is_yes_or_no = not form["properties"]

    def read(result: JSON) -> Answer[Any]:
        reply = wire_types.ElicitResult.model_validate(result)
        if reply.action != "accept":
            return Answer(reply.action, None)
        content = result.get("content") or {}  # As it was sent, with every digit.
        if is_yes_or_no and not says_yes(content):
            return Answer("decline", None)
        if schema is None:
            return Answer("accept", None)
        try:
            return Answer("accept", _validated({} if is_yes_or_no else content, schema))
        except InvalidArguments as error:
            raise ValueError(str(error)) from None

    params = {"message": message, "requestedSchema": _EMPTY_FORM if is_yes_or_no else form}
    return Question("elicitation/create", params, read)


def _validated(content: JSON, schema: type[BaseModel] | JSON) -> Any:
    """Raises ValueError."""
    if isinstance(schema, type):
        adapter = adapter_for(schema)
        tidier = Tidier(adapter.schema(), strict=False)
        content = tidier.tidy(content)
        _refuse(tidier.problems)
        return adapter.validate_arguments(content, tidier.size)
    tidier = Tidier(schema, strict=False)
    content = tidier.tidy(content)
    _refuse(tidier.problems or raw_validator(schema)(content))
    return content


def _refuse(problems: list[str]) -> None:
    if problems:
        raise ValueError("; ".join(problems[:5]))


def url_question(message: str, url: str) -> Question:
    return Question(
        "elicitation/create",
        {"mode": "url", "message": message, "url": url},
        lambda result: Answer(wire_types.ElicitResult.model_validate(result).action, None),
    )


def sampling_question(prompt: str, system: str | None, max_tokens: int) -> Question:
    message = {"role": "user", "content": {"type": "text", "text": prompt}}
    params = {"messages": [message], "maxTokens": max_tokens}
    return Question(
        "sampling/createMessage",
        params if system is None else {**params, "systemPrompt": system},
        wire_types.CreateMessageResult.model_validate,
    )


def roots_question() -> Question:
    return Question("roots/list", {}, lambda r: wire_types.ListRootsResult.model_validate(r).roots)
