from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, overload

from django.http import HttpRequest
from pydantic import BaseModel

from mcp_tools.declarations import questions
from mcp_tools.declarations.questions import Answer, Pending, Question
from mcp_tools.protocol import JSON, wire_types
from mcp_tools.protocol.clients import LOG_LEVELS, Client, LoggingLevel

if TYPE_CHECKING:
    from django.contrib.auth.models import _AnyUser

M = TypeVar("M", bound=BaseModel)
NO_DEFAULT: Any = object()

# What the official SDK's context has, and the way to do that here.
_SDK_NAMES = {
    **{level: f"ctx.log({level!r}, message)" for level in ("debug", "info", "warning", "error")},
    "report_progress": "ctx.progress(done, total, message)",
    "elicit": "ctx.ask(message, schema)",
    "elicit_url": "ctx.ask(message, url=url)",
    "list_roots": "ctx.roots()",
    "request_context": "ctx.request",
    "session": "ctx.ask(), ctx.sample(), ctx.roots() or registry.resource_updated()",
}


class Link(Protocol):
    """The running call's way back to its client."""

    @property
    def cancelled(self) -> bool: ...
    def progress(self, done: float, total: float | None, message: str | None) -> None: ...
    def log(self, level: str, data: Any) -> None: ...
    def defer(self) -> None: ...
    def can_ask(self, question: Question) -> bool: ...
    def ask(self, question: Question, key: str | None) -> Any: ...


class Context:
    """Who is calling, and the means to talk to them. No method blocks, so none is awaited."""

    def __init__(
        self, request: HttpRequest, revision: str, client: Client, link: Link | None = None
    ) -> None:
        self.request = request
        self.user: _AnyUser = request.user
        self.auth: Any = getattr(request, "auth", None)
        self.revision = revision
        self.client = client
        self._link = link

    if not TYPE_CHECKING:  # A type checker would take this to mean that any name is right.

        def __getattr__(self, name):
            message = f"'Context' object has no attribute {name!r}."
            if name in _SDK_NAMES:
                message += f" Use {_SDK_NAMES[name]}, without await."
            raise AttributeError(message, name=name, obj=self)

    @property
    def cancelled(self) -> bool:
        """Whether the call was cancelled or timed out. A long sync tool should check this."""
        return self._link is not None and self._link.cancelled

    def progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        """Report progress, if the client asked for it. `done` must grow with each report."""
        self._call.progress(done, total, message)

    def log(self, level: LoggingLevel, data: Any) -> None:
        """Send a log message, if the client wants this level."""
        if level not in LOG_LEVELS:
            raise ValueError(f"The log level must be one of: {', '.join(LOG_LEVELS)}.")
        self._call.log(level, data)

    def defer(self) -> None:
        """Move a call of a background="on_demand" tool to the background.

        This unwinds the handler, as a question does. A worker runs it again from the top, with
        the answers so far, and there this does nothing.
        """
        self._call.defer()

    @overload
    def ask(
        self, message: str, schema: type[M], *, key: str | None = ..., default: M | None = ...
    ) -> Answer[M]: ...
    @overload
    def ask(
        self,
        message: str,
        schema: JSON | None = ...,
        *,
        key: str | None = ...,
        default: Any = ...,
        url: str | None = ...,
    ) -> Answer[Any]: ...
    def ask(
        self,
        message: str,
        schema: type[BaseModel] | JSON | None = None,
        *,
        key: str | None = None,
        default: Any = NO_DEFAULT,
        url: str | None = None,
    ) -> Answer[Any]:
        """Ask the user to say yes or no, to fill in `schema`, or to visit `url`.

        Until the answer is known this unwinds the handler, which later runs again from the top.
        `default` stands in where the client cannot ask: False or None declines, and anything
        else accepts, with that value as the data.
        """
        if url is None:
            question = questions.form_question(str(message), schema)
        elif schema is None:
            question = questions.url_question(str(message), url)
        else:
            raise TypeError("ctx.ask() takes a schema or a url, not both.")
        if default is not NO_DEFAULT and not self._call.can_ask(question):
            if default is None or default is False:
                return Answer("decline", None)
            if schema is None:
                return Answer("accept", default)
            return Answer("accept", question.read(_accepted(default)).data)
        answer: Answer[Any] = self._call.ask(question, key)
        return answer

    def sample(
        self,
        prompt: str,
        *,
        system: str | None = None,
        max_tokens: int = 1000,
        key: str | None = None,
    ) -> "wire_types.CreateMessageResult":
        """Ask the client's model. The specification deprecates this."""
        question = questions.sampling_question(prompt, system, max_tokens)
        result: wire_types.CreateMessageResult = self._call.ask(question, key)
        return result

    def roots(self, *, key: str | None = None) -> "list[wire_types.Root]":
        """Ask for the client's folders. The specification deprecates this."""
        return list(self._call.ask(questions.roots_question(), key))

    def gather(self, *asks: Callable[[], Any]) -> list[Any]:
        """Ask several things in one round: ctx.gather(lambda: ctx.ask("Ship it?"), ctx.roots)."""
        answers, unanswered = [], {}
        for ask in asks:
            try:
                answers.append(ask())
            except Pending as pending:
                unanswered.update(pending.questions)
        if unanswered:
            raise Pending(unanswered)
        return answers

    @property
    def _call(self) -> Link:
        if self._link is None:
            raise RuntimeError("Only a running tool, resource or prompt can talk to the client.")
        return self._link


def _accepted(default: Any) -> JSON:
    if isinstance(default, BaseModel):
        default = default.model_dump(mode="json", by_alias=True)
    return {"action": "accept", "content": default if isinstance(default, dict) else {}}
