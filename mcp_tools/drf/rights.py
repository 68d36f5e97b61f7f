"""Asking one of a viewset's standard actions about a row, without running its handler.

Each question is a request of its own, so none is asked inside a site pass.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mcp_tools.declarations.context import Context
from mcp_tools.drf.actions import Action
from mcp_tools.drf.dispatch import Payload, Send
from mcp_tools.drf.introspection import is_drfs
from mcp_tools.drf.overrides import object_of
from mcp_tools.drf.relations import found_by, row_as_shown
from mcp_tools.exceptions import ToolError
from mcp_tools.protocol import JSON

_VERBS = {
    "retrieve": "view",
    "create": "add",
    "update": "change",
    "partial_update": "change",
    "destroy": "delete",
}
_HOOKS = {
    "add": ("create", "perform_create"),
    "change": ("update", "partial_update", "perform_update"),
    "delete": ("destroy", "perform_destroy"),
}


def rights_for(action: Action, send: Send) -> "Rights | None":
    can_be_asked = action.name in _VERBS and hasattr(action.viewset, "get_object")
    return Rights(action, send, _VERBS[action.name]) if can_be_asked else None


@dataclass
class Rights:
    """`sent` has the arguments of earlier calls, which give a nested route's other variables."""

    action: Action
    send: Send
    verb: str  # As a permission has it.

    @property
    def is_final(self) -> bool:
        """False if a handler of the site's own may still refuse someone whom it admits."""
        hooks = (getattr(self.action.viewset, name, None) for name in _HOOKS[self.verb])
        return all(map(is_drfs, filter(None, hooks)))

    def admits(self, context: Context, row: Any, sent: list[JSON]) -> bool:
        """By its permissions and, unless it adds, its queryset and its permissions for the row."""
        return bool(self._ask(lambda view: True, context, row, sent))

    def fields_shown(self, context: Context, row: Any, sent: list[JSON]) -> set[str] | None:
        """The model's fields that its result has. None if it does not admit the caller."""

        def sources(view: Any) -> dict[str, str]:
            fields = view.get_serializer(object_of(view)).fields
            return {name: each.source for name, each in fields.items() if not each.write_only}

        if not (answer := self._ask(sources, context, row, sent)):
            return None
        (payload, by_name), shown = answer, set[str]()
        with suppress(ToolError):  # A handler of the site's own may show less than its serializer.
            shown = {*map(by_name.get, row_as_shown(self.action, self.send, context, payload))}
        fields = (*row._meta.concrete_fields, *row._meta.many_to_many)
        return {each.name for each in fields if shown & {each.name, each.attname}}

    def _ask(
        self, question: Callable[[Any], Any], context: Context, row: Any, sent: list[JSON]
    ) -> tuple[Payload, Any] | None:
        def find(view: Any) -> list[Any]:
            is_ours = self.verb == "add" or getattr(object_of(view), "pk", None) == row.pk
            return [question(view)] if is_ours else []

        for url in self._urls(row, sent):
            if found := found_by(find, self.send, context, payload := Payload(url=url)):
                return payload, found[0]
        return None

    def _urls(self, row: Any, sent: list[JSON]) -> Iterator[dict[str, Any]]:
        action, own = self.action, {}
        if self.verb != "add" and action.variables:
            variable = action.lookup[1]
            if variable not in action.variables:  # A route by hand may call it something else.
                variable = action.variables[-1]
            own = {variable: action.lookup_text(row)}
        names = [name for name in action.variables if name not in own]
        fitting = (each for each in (sent if names else [{}]) if each.keys() >= {*names})
        for values in dict.fromkeys(tuple(str(each[name]) for name in names) for each in fitting):
            texts = dict(zip(names, values, strict=True)) | own
            with suppress(ValueError):
                yield {name: action.convert(name, text) for name, text in texts.items()}
