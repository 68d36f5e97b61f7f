"""The calls inside a batch: the state that each runs with, and what becomes of its result."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from mcp_tools.calls.catalog import Entry
from mcp_tools.calls.state import CallState, Stop, Stopped
from mcp_tools.declarations.questions import Question
from mcp_tools.exceptions import ToolError
from mcp_tools.protocol import JSON, numbers
from mcp_tools.protocol.errors import quoted
from mcp_tools.schemas.errors import refuse
from mcp_tools.schemas.results import json_text
from mcp_tools.threads.timers import Timer

MAX_RESULTS = 2_000  # Characters, for the results of all the hand-written tools that write.
REFERENCE = "$result"

_running: ContextVar["PartState | None"] = ContextVar("part", default=None)


class PartState(CallState):
    """That of one call in a batch. It stops when the batch does, and commits nothing itself."""

    def __init__(
        self, batch: CallState, *, is_result_used: bool = False, is_check: bool = False
    ) -> None:
        super().__init__()
        self._batch, self.is_result_used, self.is_check = batch, is_result_used, is_check
        self.caller, self.answers, self.blocks = batch.caller, batch.answers, batch.blocks

    @contextmanager
    def running(self, timeout: float | None) -> Iterator[None]:
        timer = Timer(timeout, partial(self.stop, Stop.TIMEOUT)) if timeout else None
        token = _running.set(self)
        try:
            yield
        except Stopped:
            if self._batch.cancelled or not timeout:
                raise
            raise ToolError(f"The call timed out after {timeout:g} seconds.") from None
        finally:
            _running.reset(token)
            if timer:
                timer.cancel()

    @property
    def cancelled(self) -> bool:
        return self._batch.cancelled or self.stopped is not None

    def ask(self, question: Question, key: str | None) -> Any:
        # The answer would start the batch afresh, and the calls before it need not be repeatable.
        raise ToolError("It has a question for the user, so it must be called on its own.")

    def defer(self) -> None:
        pass  # A batch with such a tool is in the background already.

    def log(self, level: str, data: Any) -> None:
        self._batch.log(level, data)


def is_in_batch() -> bool:
    return _running.get() is not None


def runs_at_once() -> bool:
    """Whether the call that is being validated will run next, with nobody asked in between."""
    return (part := _running.get()) is not None and not part.is_check


def is_result_used() -> bool:
    """False if nobody will read more of the running call's result than its id and its notices."""
    return (part := _running.get()) is None or part.is_result_used


# Results.


def substituted(value: Any, find: Callable[[Any], Any]) -> Any:
    if isinstance(value, list):
        return [substituted(item, find) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {REFERENCE}:
        return find(value[REFERENCE])
    return {key: substituted(item, find) for key, item in value.items()}


def has_reference(value: Any) -> bool:
    found: list[Any] = []
    substituted(value, found.append)
    return bool(found)


def look_up(results: dict[int, Any], reference: Any) -> Any:
    first, *steps = str(reference).split(".")
    value = results[int(first)]
    for number, step in enumerate(steps):
        if isinstance(value, dict) and step in value:
            value = value[step]
        elif isinstance(value, list) and step in map(str, range(len(value))):
            value = value[int(step)]
        elif number == 0 and step == "result" and not isinstance(value, dict):
            continue  # A client is shown a bare value as {"result": value}.
        else:
            found = f"{'.'.join([first, *steps[:number]])} {_outline(value)}"
            raise refuse([f"{REFERENCE} {quoted(str(reference))} leads nowhere: {found}."])
    return value


def _outline(value: Any) -> str:
    if isinstance(value, dict):
        return f"has {', '.join(value)}"
    if isinstance(value, list):
        return f"has {len(value)} items"
    return f"is {json_text(value)[:80]}"


def contents_of(result: JSON, entry: Entry) -> tuple[Any, list[str]]:
    """A result's value, and the notices that follow it."""
    if any(block["type"] != "text" for block in result["content"]):
        raise ToolError("It gives a file, so it must be called on its own.")
    texts, data = [block["text"] for block in result["content"]], result.get("structuredContent")
    if data is None and texts and texts[0].startswith(("{", "[")):
        with suppress(ValueError):  # Its tool declares no output schema.
            data = numbers.decode(texts[0].encode())
    if data is None:
        return "\n".join(texts), []
    if isinstance(data, dict):
        data = {key: value for key, value in data.items() if value not in texts[1:]}
        if data.keys() == {"result"}:
            data = data["result"]
    return data, texts[1:]


class Summary:
    """What a batch gives back: only what its caller does not know already."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._ids: JSON = {}
        self._read: JSON = {}
        self._written: JSON = {}
        self._notices: dict[str, list[int]] = {}

    def add(
        self,
        index: int,
        entry: Entry,
        sent: JSON,
        value: Any,
        notices: list[str],
        is_referred_to: bool,
    ) -> None:
        self._counts[entry.tool.name] += 1
        for notice in notices:
            self._notices.setdefault(notice, []).append(index)
        if entry.read_only:
            if not is_referred_to:  # Then it is there only to be seen.
                self._read[str(index)] = value
            return
        key = value.get("id") if isinstance(value, dict) else None
        if key is not None and str(key) not in (str(sent.get("id")), str(sent.get("pk"))):
            self._ids[str(index)] = key
        if not entry.tool.handler.is_from_site and value not in (None, "", "Done."):
            self._written[str(index)] = value

    def as_json(self) -> JSON:
        notices = [{"text": text, "calls": calls} for text, calls in self._notices.items()]
        results = self._read
        if len(json_text(self._written)) <= MAX_RESULTS:
            results = results | self._written
        else:
            notices.append({"text": "The results of the calls that wrote are too long to give."})
        details = {"ids": self._ids, "results": results, "notices": notices}
        counts = {"calls": self._counts.total(), "tools": dict(self._counts)}
        return counts | {name: value for name, value in details.items() if value}
