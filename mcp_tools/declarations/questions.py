"""What a handler can ask of the client, and how each reply is read."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from hashlib import sha256
from typing import Any, Generic, Literal, TypeVar

import mcp_types
from pydantic import BaseModel

from mcp_tools.declarations.arguments import Tidier
from mcp_tools.declarations.instances import adapter_for
from mcp_tools.declarations.results import jsonable
from mcp_tools.declarations.schemas import raw_validator, schema_of
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import branches, choices_of, types_of

T = TypeVar("T")

_FORMATS = {"date", "date-time", "email", "uri"}
_FIELD_KEYWORDS = {
    *("default", "description", "items", "maximum", "maxItems", "maxLength"),
    *("minimum", "minItems", "minLength"),
}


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

    @cached_property
    def digest(self) -> str:
        asked = json.dumps([self.method, self.params], sort_keys=True)
        return sha256(asked.encode()).hexdigest()[:24]


class Pending(BaseException):
    """Unwinds a handler that needs answers. It runs again from the top once they arrive.

    Not an Exception, so that a handler's own `except Exception` cannot swallow it.
    """

    def __init__(self, questions: dict[str, Question]) -> None:
        self.questions = questions


def form_question(message: str, schema: type[BaseModel] | JSON | None) -> Question:
    if isinstance(schema, type):
        form = _form_of(schema)
    else:
        form = {"type": "object", "properties": {}, **jsonable(schema or {})}

    def read(result: JSON) -> Answer[Any]:
        reply = mcp_types.ElicitResult.model_validate(result)
        if reply.action != "accept" or schema is None:
            return Answer(reply.action, None)
        if isinstance(schema, type):
            content = Tidier(schema_of(adapter_for(schema)), strict=False).tidy(reply.content or {})
            return Answer("accept", schema.model_validate_json(json.dumps(content)))
        content = Tidier(form, strict=False).tidy(reply.content or {})
        if problems := raw_validator(form)(content):
            raise ValueError("; ".join(problems))
        return Answer("accept", content)

    return Question("elicitation/create", {"message": message, "requestedSchema": form}, read)


def url_question(message: str, url: str) -> Question:
    return Question(
        "elicitation/create",
        {"mode": "url", "message": message, "url": url},
        lambda result: Answer(mcp_types.ElicitResult.model_validate(result).action, None),
    )


def sampling_question(prompt: str, system: str | None, max_tokens: int) -> Question:
    message = {"role": "user", "content": {"type": "text", "text": prompt}}
    params = {"messages": [message], "maxTokens": max_tokens}
    return Question(
        "sampling/createMessage",
        params if system is None else {**params, "systemPrompt": system},
        mcp_types.CreateMessageResult.model_validate,
    )


def roots_question() -> Question:
    return Question("roots/list", {}, lambda r: mcp_types.ListRootsResult.model_validate(r).roots)


@cache
def _form_of(model: type[BaseModel]) -> JSON:
    """A model as the flat form that clients can show. Validation uses the model itself."""
    schema = schema_of(adapter_for(model))
    titles = {field.alias or name: field.title for name, field in model.model_fields.items()}
    fields = {}
    for name, node in schema["properties"].items():
        first = next(branches(node, schema))
        kind = min(types_of(first) - {"null"})
        choices = [choice for choice in choices_of(first) if choice is not None]
        if kind == "object" or (kind == "array" and "enum" not in first.get("items", {})):
            raise TypeError(
                f"{model.__name__}.{name} cannot be asked for in a form. Use text, a number, "
                "a boolean, a choice or a list of choices."
            )
        field = {
            k: v for k, v in {**first, **node}.items() if k in _FIELD_KEYWORDS and v is not None
        }
        field.update(
            type=kind, title=str(titles.get(name) or "") or name.replace("_", " ").capitalize()
        )
        if choices and kind != "boolean":  # A form's choices are always text.
            field.update(type="string", enum=[str(choice) for choice in choices])
            field.update({"default": str(field["default"])} if "default" in field else {})
        if kind == "array":
            field["items"] = {"type": "string", "enum": list(map(str, first["items"]["enum"]))}
            field.update(
                {"default": list(map(str, field["default"]))} if "default" in field else {}
            )
        if kind == "number" and isinstance(field.get("default"), str):  # A Decimal.
            field["default"] = float(field["default"])
        if first.get("format") in _FORMATS:
            field["format"] = first["format"]
        fields[name] = field
    return {"type": "object", "properties": fields, "required": schema.get("required", [])}
