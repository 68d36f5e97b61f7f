"""Which rows an action is about, as its own view finds them, without running the action."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from django import db
from django.db.models import Model, Q, QuerySet
from rest_framework import mixins, serializers

from mcp_tools.declarations.context import Context
from mcp_tools.declarations.handlers import Target
from mcp_tools.drf.actions import STANDARD_ACTIONS, Action
from mcp_tools.drf.dispatch import Send, dispatch, keeping_nothing
from mcp_tools.drf.overrides import object_of
from mcp_tools.drf.relations import shows_name
from mcp_tools.drf.requests import Payload

MAX_RETRIEVED = 100  # Each is a request of its own.


def targets_of(action: Action, send: Send, context: Context, payload: Payload) -> list[Target]:
    """A row that is out of the caller's reach gives none, as does one that does not exist."""

    def find(view: Any) -> list[Target]:
        if (row := object_of(view)) is None:
            return []
        return [Target(type(row), [row.pk], _fields_set(action, view, row, payload.body))]

    if action.name in ("list", "create") or (
        action.is_of_viewset and not action.variables and action.name not in STANDARD_ACTIONS
    ):
        return []
    return _found_by(find, send, context, payload)


def rows_reached(
    action: Action, model: Any, context: Context, condition: Q, shows_names: bool
) -> list[Any]:
    """Those that meet the condition, and that a list or a retrieve shows the caller."""

    def listed(view: Any) -> Any:
        rows = list(view.filter_queryset(view.get_queryset()).filter(condition))
        if not shows_names:
            return rows
        shown = view.get_serializer(rows, many=True).data
        return [row for row, data in zip(rows, shown, strict=True) if shows_name(row, data)]

    def is_shown(row: Model) -> bool:
        with keeping_nothing(), _unless_refused():
            field, variable = action.lookup
            value = row
            for name in field.split("__"):  # It may cross a relation, or end in "iexact".
                value = getattr(value, name, value)
            url = {variable: action.convert(variable, str(value))}
            response = dispatch(action, context, Payload(url=url))
            serializer = getattr(getattr(response, "data", None), "serializer", None)
            if response.status_code == 200 and getattr(serializer, "instance", row) == row:
                return not shows_names or shows_name(row, response.data)
        return False

    if action.name == "list" and not action.variables and _is_drfs(action.viewset.list):
        return _found_by(listed, lambda *given: dispatch(action, *given), context, Payload())
    if action.name == "retrieve" and action.variables == [action.lookup[1]]:
        return list(filter(is_shown, QuerySet(model).filter(condition)[:MAX_RETRIEVED]))
    return []


def _found_by(
    find: Callable[[Any], Iterable[Any]], send: Send, context: Context, payload: Payload
) -> list[Any]:
    """`find` is given the view in place of its handler, so once the caller has been let in."""
    found: list[Any] = []
    with keeping_nothing(), _unless_refused():
        send(context, replace(payload, instead=lambda view: found.extend(find(view))))
    return found


@contextmanager
def _unless_refused() -> Iterator[None]:
    """Whatever stops the view would stop a real call. A failure of the database says nothing."""
    try:
        yield
    except (db.OperationalError, db.InterfaceError):
        raise
    except Exception:
        return


def _fields_set(action: Action, view: Any, row: Model, body: Any) -> set[str] | None:
    """None if code of the site's own has a say, as that may set any field."""
    if action.name != "partial_update" or not isinstance(body, dict):
        return None
    hooks = [getattr(type(view), name, None) for name in ("update", "perform_update")]
    if not all(map(_is_drfs, [action.viewset.partial_update, *hooks])):
        return None
    serializer = view.get_serializer(row)
    for name in ("to_internal_value", "validate", "save", "update"):
        if getattr(type(serializer), name) is not getattr(serializers.ModelSerializer, name):
            return None
    sources = {serializer.fields[name].source for name in body if name in serializer.fields}
    if not sources <= {each.name for each in row._meta.get_fields() if each.concrete}:
        return None
    # If its lookup changes, the same arguments may find another row.
    return {*sources, action.lookup[0].partition("__")[0]}


def _is_drfs(method: Any) -> bool:
    """Or ours. @extend_schema_view wraps a method without changing what it does."""

    def module_of(function: Any) -> str:
        return str(getattr(function, "__globals__", {}).get("__name__"))

    method = inspect.unwrap(method, stop=lambda f: not module_of(f).startswith("drf_spectacular."))
    return module_of(method).startswith((mixins.__name__, "mcp_tools."))
