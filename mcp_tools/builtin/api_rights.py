"""What the site's API says of the rows of a caller's own calls, where no admin of theirs can.

A model's permissions say nothing of whose rows are whose. So the tools of viewsets and registered
models are asked, which have `rights`. Each makes a site pass, so this is never done inside one.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from django.db import connections
from django.db.models import QuerySet

from mcp_tools.calls.access import Gate
from mcp_tools.calls.callers import Caller
from mcp_tools.changes.admin_pages import Row, are_kin, load
from mcp_tools.changes.data import RowChange, find_model
from mcp_tools.changes.visibility import Verdict, Verdicts, Viewer
from mcp_tools.declarations.context import Context
from mcp_tools.models import ToolCall
from mcp_tools.models.audit import Action
from mcp_tools.protocol import JSON


class _View(NamedTuple):
    name: str  # Of its tool.
    model: Any
    rights: Any
    is_usable: bool  # Whether the caller may use that tool.


class ApiRights:
    """For some calls, each with its recorded rows."""

    def __init__(
        self, caller: Caller, context: Context, calls: dict[ToolCall, list[RowChange]]
    ) -> None:
        self._caller, self._context, self._calls = caller, context, calls

    def to_see(self) -> Verdicts:
        verdicts: Verdicts = {}
        for call, row, views in self._rows():
            if (key := (row["model"], row["pk"])) not in verdicts:
                verdicts[key] = self._sight(call, row, views)
        return verdicts

    def to_undo(self) -> Verdicts:
        """Each also says whether the caller may take the reverse step."""
        return {
            (row["model"], row["pk"]): self._sight(call, row, views)._replace(
                may_write=self._may_reverse(call, row, views)
            )
            for call, row, views in self._rows()
        }

    def out_of_reach(self) -> list[RowChange]:
        """Of the rows that an undo has just brought back, which could not be asked about before."""
        return [
            row
            for call, row, views in self._rows()
            if _was_removed(call, row, views) and not any(self._admitting(call, row, views))
        ]

    @property
    def databases(self) -> set[str]:
        return {row["database"] for call, row, views in self._rows()}

    def _sight(self, call: ToolCall, row: RowChange, views: list[_View]) -> Verdict:
        showing = [v for v in views if v.is_usable and v.rights.verb in ("view", "change")]
        for view in sorted(showing, key=lambda each: each.rights.verb != "view"):
            if instance := _stored(view, row):
                fields = view.rights.fields_shown(self._context, instance, _sent(call))
                if fields is not None:
                    return Verdict(instance, fields)
        return Verdict(None, set())

    def _may_reverse(self, call: ToolCall, row: RowChange, views: list[_View]) -> bool | None:
        """None leaves it to the model's permission, as no tool of the caller's vouches for it."""
        if _was_removed(call, row, views):
            own = [view for view in views if view.rights.verb == "add"]
            admitting = [v for v in own if v.rights.admits(self._context, None, _sent(call))]
            if any(view.is_usable and view.rights.is_final for view in admitting):
                return True
            return False if own and not admitting and row["action"] == Action.DELETED else None
        verb = "delete" if row["action"] == Action.CREATED else "change"
        own = [view for view in views if view.rights.verb == verb]
        usable_first = sorted(own or views, key=lambda each: not each.is_usable)
        if (view := next(self._admitting(call, row, usable_first), None)) is None:
            return False
        return True if own and view.is_usable and view.rights.is_final else None

    def _admitting(self, call: ToolCall, row: RowChange, views: list[_View]) -> Iterator[_View]:
        for view in (each for each in views if each.rights.verb != "add"):
            instance = _stored(view, row)
            if instance and view.rights.admits(self._context, instance, _sent(call)):
                yield view

    def _rows(self) -> Iterator[tuple[ToolCall, RowChange, list[_View]]]:
        """Those that the API has a say in."""
        for call, rows in self._calls.items():
            for row in (each for each in rows if each["database"] in connections):
                model, views = find_model(row["model"]), self._views.get(row["model"], [])
                # An heir's view has only some of its parent's rows.
                views = [v for v in views if issubclass(model, v.model) or _stored(v, row)]  # type: ignore[arg-type]
                if any(view.rights.verb != "add" for view in views):
                    yield call, row, views

    @cached_property
    def _views(self) -> dict[str, list[_View]]:
        caller, found = self._caller, dict[str, list[Any]]()
        for label in {row["model"] for rows in self._calls.values() for row in rows}:
            model: Any = find_model(label)
            if model and not model._meta.is_composite_pk:
                found[label] = [
                    tool
                    for tool in filter(_rights_of, caller.registry.tools.values())
                    if are_kin(_model_of(tool), model)
                ]
        labels = [label for label in found if found[label]]

        def without_admin() -> list[str]:
            viewer = Viewer(caller.site_request)
            return [label for label in labels if not viewer.admins_of(find_model(label))]

        labels = labels and caller.in_site(without_admin, always=True)
        return {label: list(map(self._view_of, found[label])) for label in labels}

    def _view_of(self, tool: Any) -> _View:
        caller = self._caller
        refusal = Gate(caller).refusal(caller.catalog.entry(caller.registry, tool))
        return _View(tool.name, _model_of(tool), _rights_of(tool), not refusal)


def _rights_of(tool: Any) -> Any:
    return getattr(tool.handler, "rights", None)


def _model_of(tool: Any) -> Any:
    return tool.handler.model._meta.concrete_model


def _stored(view: _View, row: RowChange) -> Any:
    wanted = Row(view.model, row["database"], row["pk"])
    return load(QuerySet(view.model, using=row["database"]), [wanted]).get(wanted)


def _was_removed(call: ToolCall, row: RowChange, views: list[_View]) -> bool:
    """Deleted, or marked as deleted by a call that did nothing else to such rows."""
    names = call.tools.split() or [call.tool]
    verbs = {view.rights.verb for view in views if view.name in names} - {"view"}
    return row["action"] == Action.DELETED or (
        row["action"] == Action.UPDATED and verbs == {"delete"}
    )


def _sent(call: ToolCall) -> list[JSON]:
    """Its arguments, or those of each call in it."""

    def objects(items: Any) -> Iterable[JSON]:
        return [each for each in items if isinstance(each, dict)] if isinstance(items, list) else []

    own = call.arguments
    inner = [each.get("arguments") for each in objects(own.get("calls"))]
    return [own, *objects(own.get("rows")), *objects(inner)]
