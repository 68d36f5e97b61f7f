"""Undoing calls: which of them can be, who may, and the links between a call and its undoing."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from django.db import connections
from django.db.models import Count, Max, QuerySet, prefetch_related_objects
from django.utils.text import capfirst
from django.utils.translation import gettext as _

from mcp_tools.changes import log
from mcp_tools.changes.data import RowChange, describe_unlisted, find_field, model_name, shown
from mcp_tools.changes.recorder import MAX_ROWS
from mcp_tools.changes.restoring import Conflict, NotRestored, Restoration, is_left_alone
from mcp_tools.changes.visibility import Viewer, masked
from mcp_tools.database import atomic
from mcp_tools.database.rows import primary
from mcp_tools.database.search import among
from mcp_tools.exceptions import ToolError
from mcp_tools.models import Change, Reversal, ToolCall
from mcp_tools.models.audit import OPEN, Action
from mcp_tools.text import storable, visible

UNDO_CALL = "mcp_tools.undo_call"
MAX_CALLS = 5_000
MAX_PROBLEMS = 50  # That are described.


class CannotUndo(ToolError):
    def __init__(self, problems: list[str]) -> None:
        super().__init__("\n".join([_("Nothing was undone."), *problems]))


class Undo:
    """The undoing of some calls by one person, newest first and all or nothing.

    Making one writes nothing, so it is also the preview. With `lock`, in a transaction, it holds
    the calls and their rows until perform() has put those back. `refusal` gives any further
    reason why this person may not undo a call.
    """

    def __init__(
        self,
        keys: Collection[int],
        viewer: Viewer,
        refusal: Callable[[ToolCall, Viewer], str],
        *,
        lock: bool = False,
    ) -> None:
        self._viewer, self._refusal, self._lock = viewer, refusal, lock
        self.calls: list[ToolCall] = []  # Those to undo.
        self.skipped: list[str] = []  # Why each of the others needs no undoing.
        self._refusals: list[str] = []
        self._rows: dict[ToolCall, list[RowChange]] = {}
        if not viewer.user.has_perm(UNDO_CALL):
            self._refusals.append(_("Undoing needs the permission %s.") % UNDO_CALL)
        else:
            self._choose(keys)

    @cached_property
    def changes(self) -> list[RowChange]:
        """What it would do. They are exact, and nothing is hidden."""
        return self._restoration.changes()

    @cached_property
    def problems(self) -> list[str]:
        """All that stands in its way, in words that tell nothing which is hidden from them."""
        if not (self.calls or self._refusals):
            return self.skipped or [_("No call was chosen.")]
        conflicts = [*self._forbidden(), *self._restoration.conflicts]
        problems = [*self._refusals, *self._describe(conflicts[:MAX_PROBLEMS])]
        problems = list(dict.fromkeys(problems))[:MAX_PROBLEMS]
        if len(self._refusals) + len(conflicts) > MAX_PROBLEMS:
            problems.append(_("There are more than these."))
        return problems

    def perform(self, give_up: Callable[[], bool]) -> None:
        """Raises CannotUndo. `give_up` ends a wait for SQLite's lock."""
        with ExitStack() as stack:
            # The call's own transaction may not cover them all.
            for alias in sorted({row["database"] for rows in self._rows.values() for row in rows}):
                if alias in connections and not connections[alias].in_atomic_block:
                    stack.enter_context(atomic(alias, give_up))
            if self.problems:
                raise CannotUndo(self.problems)
            try:
                self._restoration.write()
            except NotRestored as error:
                raise CannotUndo(list(self._describe([error.conflict]))) from None
            Reversal.objects.bulk_create(Reversal(call=call) for call in self.calls)
            new = primary(Reversal).filter(among("call", [call.pk for call in self.calls]), by=None)
            log.when_saved(lambda call: new.update(by=call.pk))

    def _choose(self, keys: Collection[int]) -> None:
        counts = primary(Change).filter(among("call", keys)).values_list("call")
        recorded = {key: rest for key, *rest in counts.annotate(Max("pk"), Count("pk"))}
        total = sum(count for latest, count in recorded.values())
        if len(keys) > MAX_CALLS or (len(recorded) > 1 and total > 2 * MAX_ROWS):
            self._refusals.append(_("That is too much to undo at once. Choose fewer calls."))
            return
        found = primary(ToolCall).filter(among("pk", keys)).order_by("pk")
        calls = list(found.select_for_update() if self._lock else found)
        for key in sorted({*keys} - {call.pk for call in calls}):
            self._refusals.append(_("There is no call with the id %s.") % key)
        # In the order in which they committed, which for a long call is not that of their starts.
        calls.sort(key=lambda call: recorded.get(call.pk, [0])[0], reverse=True)
        for start in range(0, len(calls), 500):
            prefetch_related_objects(calls[start : start + 500], "changes")
        reversals = Reversals(keys)
        for call in calls:
            self._consider(call, reversals)

    def _consider(self, call: ToolCall, reversals: "Reversals") -> None:
        changes = log.exact_changes_of(call)
        rows = [row for row in changes["rows"] if not is_left_alone(row["model"])]
        unlisted = [each for each in changes["unlisted"] if not is_left_alone(each["model"])]
        if reversals.is_undone(call.pk):
            self.skipped.append(_("%s has been undone already.") % call)
        elif reason := _flaw_of(call, unlisted) or (rows and self._refusal(call, self._viewer)):
            self._refusals.append(f"{call}: {reason}")
        elif not rows:
            self.skipped.append(_("%s changed nothing that undo puts back.") % call)
        else:
            self.calls.append(call)
            self._rows[call] = rows
            reversals.add(call.pk)

    @cached_property
    def _restoration(self) -> Restoration:
        return Restoration(self._rows.values(), lock=self._lock)

    def _forbidden(self) -> Iterator[Conflict]:
        is_own = all(map(self._viewer.is_own, self.calls))
        verdicts = self._viewer.may_make(self.changes, must_see=not is_own)
        # A conflict's row says what the calls did to it, which is the reverse.
        refusals = {
            Action.CREATED.value: (Action.DELETED, _("You may not add it again.")),
            Action.UPDATED.value: (Action.UPDATED, _("You may not change it back.")),
            Action.DELETED.value: (Action.CREATED, _("You may not delete it.")),
        }
        for row, is_allowed in zip(self.changes, verdicts, strict=True):
            if not is_allowed:
                action, reason = refusals[row["action"]]
                yield Conflict({**row, "action": action.value}, reason)

    def _describe(self, conflicts: list[Conflict]) -> Iterator[str]:
        every = [row for rows in self._rows.values() for row in rows]
        subjects: list[list[RowChange]] = []
        for row, _reason, edits in conflicts:
            is_there = bool(edits) or row["action"] == Action.UPDATED
            subjects.append([{**row, "fields": list(edits)} if is_there else row])
        views = self._viewer.see(*subjects)
        rows = iter(masked([row for seen in views for row in seen.rows], every))
        for conflict, seen in zip(conflicts, views, strict=True):
            label = capfirst(model_name(conflict.row["model"]))
            if not seen.rows:
                yield _("%s (hidden from you): %s") % (label, conflict.reason)
                continue
            row = next(rows)
            name = f" {shown(row['name'])}" if row["name"] else ""
            details = [_describe_edit(row, each) for each in row["fields"] if conflict.edits]
            yield visible(" ".join([f"{label} {row['pk']}{name}: {conflict.reason}", *details]))


class Reversals:
    """Which calls are undone. One stands again once the call that undid it has been undone."""

    def __init__(self, keys: Collection[int]) -> None:
        self._by: defaultdict[int, list[int | None]] = defaultdict(list)
        while keys:
            links = list(primary(Reversal).filter(among("call", keys)).values_list("call", "by"))
            known = {*self._by, *keys}
            for key in keys:
                self._by[key] = []
            for call, by in links:
                self._by[call].append(by)
            keys = {by for call, by in links if by is not None} - known

    def add(self, key: int) -> None:
        """It is about to be undone."""
        self._by[key].append(None)

    def is_undone(self, key: int) -> bool:
        return any(by is None or not self.is_undone(by) for by in self._by[key])


def undone_by(calls: Iterable[ToolCall]) -> "QuerySet[ToolCall]":
    """The calls that these undid."""
    links = primary(Reversal).filter(among("by", [call.pk for call in calls]))
    found: QuerySet[ToolCall] = primary(ToolCall).filter(pk__in=links.values("call"))
    return found


def _flaw_of(call: ToolCall, unlisted: list[Any]) -> str:
    """Why its record is not enough to undo it, or ""."""
    rows = [each for each in call.changes.all() if each.action != Action.UNLISTED]
    if call.outcome in OPEN:
        return _("It has not ended yet.")
    if call.detail.startswith(log.LOST):
        return _("Its changes could not be recorded.")
    if not unlisted:
        return ""
    if not all(each.is_exact for each in rows):
        return _("It is from before the upgrade, when the log masked and cut the values it kept.")
    if not any(each.action == Action.UNLISTED for each in call.changes.all()):
        return _("Its values were sealed under a SECRET_KEY that the site no longer has.")
    return " ".join([_("Its record is incomplete."), *map(describe_unlisted, unlisted)])


def _describe_edit(row: RowChange, edit: Any) -> str:
    field = find_field(row["model"], edit["name"])
    old, new = (storable(shown(edit[side]), 200) for side in ("old", "new"))
    message = _("%(field)s was left as %(old)s, and is now %(new)s.")
    return message % {"field": capfirst(field.verbose_name), "old": old, "new": new}
