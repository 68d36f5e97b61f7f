"""run_batch: many calls as one unit of work.

It is an ordinary tool, which takes on the rules of the tools that a call of it names: see
_entry_for(). Whatever can refuse it as a whole comes in Batch.admit(), before anything runs.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

from django.utils.crypto import salted_hmac

from mcp_tools.builtin.batch_queries import rows_from
from mcp_tools.calls import effects, failures
from mcp_tools.calls.access import BuiltIn, Gate, Refused
from mcp_tools.calls.batches import (
    REFERENCE,
    PartState,
    Summary,
    contents_of,
    has_reference,
    look_up,
    substituted,
)
from mcp_tools.calls.catalog import Catalog, Entry
from mcp_tools.calls.disclosure import Disclosure, schema_of
from mcp_tools.calls.pipeline import ToolRun
from mcp_tools.changes import comparing
from mcp_tools.changes.undo import Reversals
from mcp_tools.conf import get_settings
from mcp_tools.database import watcher
from mcp_tools.database.rows import primary
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.handlers import Bound, Target
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.tools import Hint
from mcp_tools.exceptions import InvalidArguments, ToolError
from mcp_tools.models import Reversal, SpentState
from mcp_tools.models.audit import Outcome
from mcp_tools.protocol import JSON, numbers
from mcp_tools.protocol.clients import require_tasks
from mcp_tools.protocol.errors import quoted
from mcp_tools.protocol.messages import check_size
from mcp_tools.protocol.schemas import map_children
from mcp_tools.schemas.arguments import BLANKS
from mcp_tools.schemas.errors import refuse, unknown_argument
from mcp_tools.schemas.results import data_result, json_text
from mcp_tools.secrets.arguments import MAX_SECRETS, Redaction, SecretMap
from mcp_tools.secrets.sealing import BrokenSeal, seal, unseal
from mcp_tools.server import tasks
from mcp_tools.sources.expect import EXPECT
from mcp_tools.stored.submission import fingerprint, open_calls
from mcp_tools.text import storable

MAX_CALLS = 2_000
MAX_IN_FOREGROUND = 250

_OBJECT: JSON = {"type": "object", "additionalProperties": True}
_SECRET: JSON = {"format": "password"}
_CALL: JSON = {"name": {"type": "string"}, "arguments": _OBJECT}
_ARGUMENTS: JSON = {
    "calls": {
        "type": "array",
        "items": {"type": "object", "properties": _CALL, "required": ["name"]},
        "description": "Calls of any tools, in order.",
    },
    "name": {"type": "string", "description": "Or one tool, with rows or sql."},
    "rows": {"type": "array", "items": _OBJECT, "description": "The arguments of each call."},
    "sql": {
        "type": "string",
        "description": "A query whose columns are the arguments: SELECT id, stock + 5 AS stock ...",
    },
    "filters": {**_OBJECT, "description": "For sql, as a query takes them."},
    "key": {"type": "string", "description": "With the same key, a retry does not run again."},
}
_KINDS = {"array": (list, "an array"), "object": (dict, "an object"), "string": (str, "text")}


@dataclass(frozen=True)
class Call:
    path: str  # Where it is among the batch's arguments, for a message.
    name: str
    arguments: JSON


class Batch:
    """Both a Handler and its Contract. Each run of the tool gets one of its own."""

    is_async = is_lazy = is_from_site = is_recursive = hides_arguments = False
    has_own_request = True  # Each of its calls makes its own site pass.
    output_schema = None
    summary = description = ""

    def __init__(self, sent: JSON, find: Callable[[str], Entry | None]) -> None:
        """It refuses nothing yet, as its caller may not be allowed to know that it exists."""
        self._problems: list[str] = []
        self._given = self._members(sent, _ARGUMENTS, ())
        self._calls = self._calls_in(self._given)
        names = [self._given["name"]] if "name" in self._given else [c.name for c in self._calls]
        self.entries = {name: entry for name in dict.fromkeys(names) if (entry := find(name))}
        self._names = names
        self._first_result: JSON | None = None  # If it has run already, under its key.

    @property
    def contract(self) -> "Batch":
        return self

    @property
    def location(self) -> str:
        """A stored call does not run if this has changed, so neither if one of its tools has."""
        return " ".join([__name__, *(fingerprint(each.tool) for each in self._described)])

    def is_plainly_sound(self) -> bool:
        return True

    # Reading the arguments. Those of each call stay as they were sent, for its own tool to read.

    def _calls_in(self, given: JSON) -> list[Call]:
        if len(listed := given.get("calls") or given.get("rows") or []) > MAX_CALLS:
            self._problems.append(_too_many(f"There are {len(listed):,} calls"))
            return []
        if "calls" not in given:
            rows = (self._read(row, _OBJECT, f"rows.{n}") for n, row in enumerate(listed))
            name = given.get("name", "")
            return [Call(f"rows.{n}", name, row or {}) for n, row in enumerate(rows)]
        calls = []
        for index, item in enumerate(listed):
            path = f"calls.{index}"
            call = self._members(self._read(item, _OBJECT, path) or {}, _CALL, (path,))
            if "name" not in call:
                self._problems.append(f"{path}.name: Field required")
            calls.append(Call(path, call.get("name", ""), call.get("arguments", {})))
        return calls

    def _members(self, sent: JSON, schemas: JSON, path: tuple[str, ...]) -> JSON:
        """Without those that are blank, which some clients send for whatever they leave out."""
        members = {}
        for name, value in sent.items():
            if name not in schemas:
                if name not in get_settings().IGNORED_ARGUMENTS:
                    self._problems.append(unknown_argument((*path, name), schemas))
            elif value not in BLANKS:
                members[name] = self._read(value, schemas[name], ".".join((*path, name)))
        return {name: value for name, value in members.items() if value}

    def _read(self, value: Any, schema: JSON, path: str) -> Any:
        kind, words = _KINDS[schema["type"]]
        if kind is str and type(value) is int:
            return str(value)
        if kind is not str and isinstance(value, str):  # Sent as JSON text.
            with suppress(ValueError):
                check_size(value.encode(), get_settings().MAX_VALUES)
                value = numbers.decode(value.encode())
        if isinstance(value, kind):
            return value
        self._problems.append(f"{path}: Input should be {words}.")
        return None

    @cached_property
    def input_schema(self) -> JSON:
        """With each call's own schema in its place, since only that one tells its secrets."""
        if not (self._given or self._problems):
            return {"type": "object", "properties": _ARGUMENTS}
        definitions: JSON = {}
        own = {each.tool.name: _embedded(each, definitions) for each in self._described}
        shapes = {
            name: {"type": "object", "properties": _CALL | {"arguments": own.get(name, _SECRET)}}
            for name in {each.name for each in self._calls}
        }
        calls: JSON = {"type": "array", "prefixItems": [shapes[each.name] for each in self._calls]}
        rows: JSON = {"type": "array", "items": own.get(self._given.get("name", ""), _SECRET)}
        if self._problems or len(self._given.keys() & {"calls", "name"}) != 1:
            calls = rows = {"type": "array", **_SECRET}  # Nothing says whose they are.
        properties = _ARGUMENTS | {"calls": calls, "rows": rows}
        words = set(map(str.lower, self._words_of_sql))
        if any(words & _secret_names(each) for each in self._described):
            properties["sql"] = {"type": "string", **_SECRET}
        return {"type": "object", "properties": properties, "$defs": definitions}

    @cached_property
    def form_arguments(self) -> list[str] | None:
        """`sql` may spell out a secret. It is then masked until its rows turn out to hold none."""
        columns = dict.fromkeys(self._words_of_sql, "")
        return ["sql"] if columns and self._masked(columns) != columns else None

    @property
    def _words_of_sql(self) -> list[str]:
        return re.findall(r"\w+", self._given.get("sql", ""))

    def _masked(self, row: JSON) -> JSON:
        entry = self.entries.get(self._given.get("name", ""))
        return Redaction(row, entry.secrets if entry else SecretMap({})).arguments

    @cached_property
    def _described(self) -> list[Entry]:
        return [each for each in self.entries.values() if each.secrets.root]

    # Before the unit of work.

    def admit(self, run: ToolRun) -> None:
        self._run = run
        self._check_arguments()
        self._check_tools()
        is_new = False
        self._key = Key(run, self._given) if "key" in self._given else None
        if not run.is_resumed:
            if self._key:
                self._first_result = self._key.result() or self._key.status()
            if "sql" in self._given and not self._first_result:
                is_new = self._fix_rows()
        if self._first_result or not self._calls:
            run.entry.waive_consent()
            run.record.note = _REPEAT if self._first_result else ""
            return
        if self.form_arguments and all(self._masked(row) == row for row in self._given["rows"]):
            run.record.note_input("sql", self._given["sql"], is_password=False)
        self._check_references()
        if len(Disclosure.of(run.entry, run.arguments).secrets) > MAX_SECRETS:
            raise ToolError(f"A batch takes at most {MAX_SECRETS} secrets. Split it up.")
        if not run.is_resumed:
            self._throttle(is_new)
            run.entry.is_deferred |= len(self._calls) > MAX_IN_FOREGROUND

    def _check_arguments(self) -> None:
        if self._problems:
            raise refuse(self._problems)
        given = self._given.keys() - {"key"}
        if self._run.is_resumed and "sql" in given:
            given -= {"rows"}
        if given not in [{"calls"}, {"name", "rows"}, {"name", "sql"}, {"name", "sql", "filters"}]:
            raise refuse(["Send either calls, or name with rows, or name with sql. None is empty."])

    def _check_tools(self) -> None:
        caller = self._run.caller
        for name in dict.fromkeys(self._names):
            if reason := self._refusal_of(name):
                refused = Refused(name, reason)
                # A worker says by itself that the call may no longer run.
                raise refused if self._run.is_resumed else failures.Explained(_refusal(refused))
            entry = self.entries[name]
            if problem := _obstacle(entry):
                raise ToolError(f"{name} cannot be in a batch. {problem}")
            if entry.tool.background == "required" and not self._run.is_resumed:
                require_tasks(caller.revision, caller.client)
        rehearsed = [name for name, entry in self.entries.items() if entry.is_rehearsed]
        if rehearsed and not self._run.entry.is_rehearsed:
            other = next(name for name, each in self.entries.items() if not _can_rehearse(each))
            raise ToolError(
                f"{rehearsed[0]} is rehearsed for whoever decides it, and {other} cannot be. "
                "Put them in separate batches."
            )
        if len(self._run.entry.approval) > 255:
            raise ToolError("These tools need too many kinds of approval. Split the batch up.")

    def _refusal_of(self, name: str) -> str:
        run = self._run
        if (entry := self.entries.get(name)) is None:
            return "There is no such tool."
        reason = run.gate.refusal(entry)
        if reason or entry.is_offered_on(run.caller.revision):
            return reason
        return "The tool is not offered on this revision."

    def _fix_rows(self) -> bool:
        """From here on it has `rows`, so what is shown and stored is what runs.

        Says whether they are new. After a question the query has run again, and must agree.
        """
        run = self._run
        try:
            rows = rows_from(run, self._given, self.entries[self._given["name"]], MAX_CALLS)
        except ToolError as error:
            if self.form_arguments:
                raise failures.Explained(replace(run.explain(error), kind=_UNQUOTED)) from error
            raise
        run.arguments = self._given = {**self._given, "rows": rows}
        self._calls = self._calls_in(self._given)
        if Disclosure.of(run.entry, {"rows": rows}).secrets:
            raise refuse(["sql: A secret cannot come from a query. Send it in rows."])
        if (earlier := run.state.answers.pin("rows", digest := _hash(rows))) not in (None, digest):
            raise ToolError(
                "The query's rows have changed since the user was asked. Call it again."
            )
        return earlier is None

    def _check_references(self) -> None:
        self._used: set[int] = set()  # The calls of whose results more than the id is needed.
        self._referred: set[int] = set()  # Those whose results a later call refers to.
        self._referring: set[int] = set()  # Those later calls.

        def note(index: int, call: Call, reference: Any) -> None:
            where = f"{call.path}: {REFERENCE} {quoted(str(reference))}"
            first, _, rest = str(reference).partition(".")
            if not (first.isdecimal() and len(first) < 9 and int(first) < index):
                raise refuse([f'{where} must begin with the number of an earlier call: "0.id".'])
            if _needs_consent(self._run.entry) and self._entry_of(int(first)).read_only:
                problem = "is from a read, which whoever decides the batch would not be shown."
                raise refuse([f"{where} {problem} Make the read first, and send its value."])
            self._referring.add(index)
            self._referred.add(int(first))
            if rest != "id":
                self._used.add(int(first))

        for index, call in enumerate(self._calls if "sql" not in self._given else ()):
            substituted(call.arguments, partial(note, index, call))

    def _throttle(self, is_new: bool) -> None:
        run, counts = self._run, Counter(call.name for call in self._calls)
        for name, entry in self.entries.items():
            run.count_against(entry, counts[name], is_new=is_new)

    # Inside it.

    def bind(self, arguments: JSON, context: Context) -> Bound:
        run = self._run
        if self._first_result or not self._calls:
            return Bound(lambda: self._first_result or {"calls": 0}, arguments)
        targets = cache(self._validate_each)
        if _needs_consent(run.entry) and not (run.entry.is_rehearsed or run.is_resumed):
            targets()  # No one confirms what cannot work.
        return Bound(self._perform, arguments, targets)

    def tool_result(self, value: JSON) -> JSON:
        return data_result(value)

    def _validate_each(self) -> list[Target]:
        """Against the rows as they are now. It gives those that an approver is to be shown."""
        run, targets = self._run, list[Target]()
        for index, call in enumerate(self._calls):
            # Without an argument that awaits a result it may be invalid, but may still name a row.
            known = {name: each for name, each in call.arguments.items() if not has_reference(each)}
            with (
                self._part(index, known, _UNCHECKED if index else "") as part,
                suppress(*[InvalidArguments] if index in self._referring else []),
            ):
                targets += part.check_in_batch(with_targets=bool(run.entry.approval))
        # Those that were approved stay as they are until their turn, which may be a while.
        for target in targets if run.is_resumed else ():
            run.caller.in_site(partial(comparing.snapshot, [target], lock=True))
        return targets

    def _perform(self) -> JSON:
        if self._key and not self._key.claim():  # Its repeat has overtaken it.
            self._run.record.note = _REPEAT
            return self._key.result() or {}
        effects.hold()
        summary, kept, total = Summary(), dict[int, Any](), len(self._calls)
        for index, call in enumerate(self._calls):
            entry = self._entry_of(index)
            with self._part(index, call.arguments, _AFTERMATH if index else "", kept) as part:
                value, notices = contents_of(part.run_in_batch(), entry)
            if index in self._referred:
                kept[index] = value
            summary.add(index, entry, part.arguments, value, notices, index in self._referred)
            if (index + 1) % (total // 100 or 1) == 0 or index + 1 == total:
                self._run.state.progress(index + 1, total, None)
        result = summary.as_json()
        if self._key:
            self._key.keep(result)
        return result

    @contextmanager
    def _part(
        self, index: int, arguments: JSON, advice: str, results: dict[int, Any] | None = None
    ) -> Iterator[ToolRun]:
        """The run of one call. Whatever it raises becomes the batch's failure."""
        call, entry = self._calls[index], self._entry_of(index)
        state = PartState(
            self._run.state, is_result_used=index in self._used, is_check=results is None
        )
        part = self._run.part(state, entry, arguments)
        try:
            if results is not None and index in self._referring:
                filled = substituted(arguments, partial(look_up, results))
                sent, got = (set(Disclosure.of(entry, x).secrets) for x in (arguments, filled))
                if got - sent:  # The batch's log would not know to mask it.
                    raise refuse([f"A secret cannot come from {REFERENCE}. Send it as it is."])
                part = self._run.part(state, entry, filled)
            with state.running(None if entry.tool.timeout == -1 else entry.tool.timeout):
                yield part
        except Exception as error:
            failure = _refusal(error) if isinstance(error, Refused) else part.explain(error)
            heading = f"{call.path} ({call.name}) failed, so nothing in the batch was saved."
            if "sql" in self._given:  # Its caller has not seen the rows.
                row = {name: value for name, value in arguments.items() if name != EXPECT}
                heading += f" The query gave it {storable(json_text(self._masked(row)), 300)}"
            if failures.is_conflict(error):
                advice = f"{_CONFLICT} {advice}"
            lines = [heading, part.record.scrub(failure.message), advice]
            kind = failure.kind and f"{heading} {failure.kind}"
            message = "\n".join(filter(None, lines))
            raise failures.Explained(replace(failure, message=message, kind=kind)) from error

    def _entry_of(self, index: int) -> Entry:
        return self.entries[self._calls[index].name]


_REPEAT = "A repeat of an earlier batch with the same key. Nothing was run."
_UNQUOTED = "Its query failed. The error is left out, as it may quote a secret."
_CONFLICT = "Another transaction wanted the same rows, so send the batch again."
_AFTERMATH = (
    "No mail was sent, and no file deleted. Anything else that the earlier calls did outside the "
    "database has happened."
)
_UNCHECKED = (
    "Nothing has run. Before a batch is put to a person, each call is checked against the rows as "
    f"they are now. For a row that an earlier call adds, use {REFERENCE}."
)


def _too_many(count: str) -> str:
    return f"{count}, and a batch takes {MAX_CALLS:,} at most. Nothing has run. Split it up."


def _refusal(error: Refused) -> failures.Failure:
    """The caller is told no more of a hidden tool than of a missing one. The log has the reason."""
    message = f"{error.message} Nothing in the batch was saved."
    return failures.Failure(Outcome.DENIED, message, kind=f"{message} {error.reason}")


def _obstacle(entry: Entry) -> str:
    tool = entry.tool
    if tool.for_call or tool.mirrors:  # Its rules, or a gateway's, go by one call's arguments.
        return "Call it on its own."
    if tool.is_relay:
        return "Name the tool that does the work."
    if not (entry.read_only or entry.is_atomic):
        return "It has no transaction, so it could not be taken back."
    return ""


def _needs_consent(entry: Entry) -> bool:
    return bool(entry.approval or entry.confirm)


def _can_rehearse(entry: Entry) -> bool:
    return entry.tool.rehearse or entry.read_only


def _secret_names(entry: Entry) -> set[str]:
    fields = entry.secrets.root.get("properties", {})
    return {name.lower() for name, schema in fields.items() if SecretMap(schema).has_secrets}


def _embedded(entry: Entry, definitions: JSON) -> JSON:
    """A tool's schema, for a place inside another whose $defs are `definitions`."""
    prefix = str(len(definitions))

    def moved(node: JSON) -> JSON:
        node = map_children({k: v for k, v in node.items() if k not in _UNMOVED}, moved)
        if isinstance(reference := node.get("$ref"), str):
            node["$ref"] = f"#/$defs/{prefix}-{reference.rpartition('/')[2]}"
        return node

    schema = entry.with_form_arguments(schema_of(entry))
    for name, each in {**schema.get("$defs", {}), "#": schema}.items():
        definitions[f"{prefix}-{name}"] = moved(each) if isinstance(each, dict) else each
    return {"$ref": f"#/$defs/{prefix}-#"}


_UNMOVED = ("$defs", "x-mcp-header")


# Keys.


class Key:
    """A user's name for one batch. Its row commits with the batch's writes, or not at all."""

    def __init__(self, run: ToolRun, given: JSON) -> None:
        self._run, self._key = run, given["key"]
        self._nonce = _hash([run.caller.identity, run.entry.label, self._key])[:32]
        self._digest = self._digest_of(given)
        self._row = primary(SpentState).filter(nonce=self._nonce)

    def result(self) -> JSON | None:
        """That of the batch which has run under this key, if one has."""
        if not (outcome := self._row.values_list("outcome", flat=True).first()):
            return None
        try:
            digest, result, call_id = json.loads(unseal(outcome))
        except BrokenSeal:
            raise ToolError("A batch has run under this key, but its result is lost.") from None
        self._check(digest)
        # Calls have no index by that id, and those that were ever undone are few.
        keys = set(primary(Reversal).filter(call__call_id=call_id).values_list("call", flat=True))
        if any(map(Reversals(keys).is_undone, keys)):
            raise ToolError(
                "The batch with this key has run, and has been undone since. Nothing was run now. "
                "To make its changes again, choose a new key."
            )
        return dict(result)

    def status(self) -> JSON | None:
        """That of the batch which waits or runs in the background under this key, if one does."""
        caller = self._run.caller
        for call in open_calls(caller).filter(registry=caller.registry.key, tool=self._run.name):
            sent = numbers.decode(call.arguments.encode() or b"{}")
            given = Batch(sent, lambda name: None)._given
            own = tasks.find_own(caller, call.pk) if given.get("key") == self._key else None
            if own and own.is_open:
                self._check(self._digest_of(given))
                return dict(tasks.status_of(caller, own)["structuredContent"])
        return None

    def claim(self) -> bool:
        """While another batch has it, this waits for that one to end."""
        with watcher.only():
            return SpentState.claim(self._nonce)

    def keep(self, result: JSON) -> None:
        outcome = [self._digest, result, self._run.state.answers.id]
        with watcher.only():
            self._row.update(outcome=seal(json_text(outcome)))

    def _check(self, digest: str) -> None:
        if digest != self._digest:
            raise refuse(["key: It was used for a batch with other arguments. Choose a new one."])

    @staticmethod
    def _digest_of(given: JSON) -> str:
        """A stored batch also has the rows that its SQL gave."""
        return _hash({**given, "rows": None} if "sql" in given else given)


def _hash(data: Any) -> str:
    text = json.dumps(numbers.with_digits(data), sort_keys=True)
    return salted_hmac(__name__, text, algorithm="sha256").hexdigest()


# The tool.


def _entry_for(entry: Entry, catalog: Catalog, registry: Registry, arguments: JSON) -> Entry:
    """Whatever one of its tools asks for, the batch asks for."""
    batch = Batch(arguments, partial(catalog.find, registry))
    parts = list(batch.entries.values())
    confirm: bool | str = bool(entry.confirm)
    if asking := [each for each in parts if each.confirm]:
        own = (f"{each.tool.name}: {each.confirm}" for each in asking if each.confirm is not True)
        confirm = "\n".join(["Run all of these calls?", *own])
    return entry.adapted(
        parts,
        approvals=[each.approval for each in parts],
        handler=batch,
        admit=batch.admit,
        confirm=confirm,
        background=any(each.tool.background for each in parts) or entry.tool.background,
        rehearse=bool(parts) and all(map(_can_rehearse, parts)),
    )


def _has_a_write(gate: Gate) -> bool:
    entries = gate.caller.catalog.entries(gate.caller.registry)
    # Not _obstacle(), which would build each tool's schema.
    writes = (each for each in entries if each.is_atomic and not each.read_only)
    return any(not (e.tool.for_call or e.tool.is_relay or gate.refusal(e)) for e in writes)


TOOLS = [
    BuiltIn(
        handler=Batch({}, lambda name: None),
        name="run_batch",
        title="Run a batch of calls",
        description=f"Make up to {MAX_CALLS:,} calls as one: all are saved, or none. In arguments, "
        '{{"$result": "0.id"}} stands for the id that the first call gave.',
        annotations=~Hint.READ_ONLY | Hint.DESTRUCTIVE,
        background="on_demand",
        needs_site_tools=True,
        is_listed_for=_has_a_write,
        for_call=_entry_for,
    )
]
