"""What a handler can ask of the client, and how each reply is read."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel

from mcp_tools.declarations.adapters import adapter_for
from mcp_tools.declarations.arguments import Tidier
from mcp_tools.declarations.forms import YES_OR_NO, form_of_model, form_of_schema, says_yes
from mcp_tools.declarations.results import jsonable
from mcp_tools.declarations.schemas import raw_validator
from mcp_tools.exceptions import InvalidArguments
from mcp_tools.protocol import JSON, wire_types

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
        if params.get("requestedSchema") == YES_OR_NO:
            # A requestState from a server that asks with an empty form must still be answerable.
            params = {**params, "requestedSchema": _EMPTY_FORM}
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
    # Some clients accept an empty form by themselves, with nobody looking.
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

    params = {"message": message, "requestedSchema": YES_OR_NO if is_yes_or_no else form}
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
