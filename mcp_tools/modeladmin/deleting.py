"""delete_<model>: read the confirmation page, and confirm it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.http import QueryDict
from django.utils.text import capfirst

from mcp_tools.calls import effects
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.handlers import Bound, Target
from mcp_tools.declarations.tools import Hint
from mcp_tools.exceptions import ToolError
from mcp_tools.modeladmin.base import AdminTool, result_of
from mcp_tools.modeladmin.pages import Page, get, open_page, post
from mcp_tools.modeladmin.permissions import Permissions
from mcp_tools.modeladmin.records import plain
from mcp_tools.modeladmin.steps import NO_CHANGE, Steps
from mcp_tools.protocol import JSON
from mcp_tools.schemas.forms import text_of
from mcp_tools.secrets.policy import secret_models
from mcp_tools.site import requests

MAX_NAMED = 100


class DeleteTool(AdminTool):
    verb = page = "delete"
    hints = Hint.DESTRUCTIVE

    @property
    def summary(self) -> str:
        return f"Delete one {self.opts.verbose_name}, and the rows that depend on it."

    def describe_arguments(self) -> JSON:
        return self.id_schema

    def is_allowed(self, permissions: Permissions) -> bool:
        return permissions.for_some_row(self.admin, "delete")

    def prepare(self, arguments: JSON, context: Context) -> Bound:
        key = self.id_in({"id": arguments["id"]} if "id" in arguments else arguments)

        def read(page: Page) -> Callable[[], JSON]:
            if page.is_html and "deleted_objects" not in page.context:  # The site's own page.
                values = {name: value for name, value in arguments.items() if name != "id"}
                steps = Steps(self, context, values)
                steps.is_deletion = True
                return partial(self._confirm, key, steps, steps.start_at(page))
            self.id_in(arguments)
            return partial(self._delete, key, doomed_on("deleted_objects", page), context)

        run = open_page(context, get(self.url(key)), read)
        return Bound(run, arguments, lambda: [Target(self.model, [key], deletes=True)])

    def _confirm(self, key: Any, steps: Steps, target: requests.Target) -> JSON:
        effects.hold()  # A further page may need a browser.
        ending = steps.take(target)
        if (remaining := remaining_of(self.stored_rows, [key])) and NO_CHANGE in ending.notes:
            raise ToolError(" ".join(["The admin deleted nothing.", *ending.data["messages"]]))
        return deletion_result(ending.data, remaining, ending.notes)

    def _delete(self, key: Any, doomed: JSON, context: Context) -> JSON:
        def read(page: Page) -> JSON:
            warnings = page.warnings(has_saved=page.has_saved)
            if "deleted_objects" in page.context:
                doomed_on("deleted_objects", page)
            remaining = remaining_of(self.stored_rows, [key])
            says_so = any(each.level == messages.SUCCESS for each in page.messages)
            if remaining and not (page.has_saved or says_so):
                raise page.refusal("The admin deleted nothing, so this needs a browser.")
            return deletion_result(doomed, remaining, warnings)

        return open_page(context, post(self.url(key), QueryDict("post=yes")), read)


def remaining_of(rows: "QuerySet[Any]", keys: list[Any]) -> list[Any]:
    return [plain(key) for key in rows.filter(pk__in=keys).values_list("pk", flat=True)]


def deletion_result(data: JSON, remaining: list[Any], notes: list[str]) -> JSON:
    """The confirmation page says what would go, and the admin's own code may do less."""
    if not remaining:
        return result_of(data, notes)
    note = (
        "Each row in still_stored is still in the database: this admin may only mark it as "
        "deleted, or have passed over it."
    )
    return result_of(data | {"still_stored": remaining}, [*notes, note])


def doomed_on(name: str, page: Page) -> JSON:
    """What a confirmation page lists under that name. Raises if it says that they cannot go."""
    if name not in page.context:
        raise page.refusal("The admin did not ask for confirmation, so this needs a browser.")
    if protected := page.context.get("protected"):
        raise ToolError(
            "\n- ".join(["Nothing was deleted. It is protected by:", *_named(protected)])
        )
    if lacking := page.context.get("perms_lacking"):
        kinds = ", ".join(sorted(map(text_of, lacking)))
        raise PermissionDenied(
            f"Nothing was deleted. You may not delete what would go too: {kinds}."
        )
    counts = {
        text_of(kind): count for kind, count in dict(page.context.get("model_count", ())).items()
    }
    return {"deleted": _named(page.context[name]), "counts": counts}


def _named(nested: Any) -> list[str]:
    # A token's name may be the token itself.
    secret = {str(capfirst(model._meta.verbose_name)) for model in secret_models()}
    entries, names = list(_flat(nested)), []
    for text in map(text_of, entries[:MAX_NAMED]):
        kind = text.partition(": ")[0]
        names.append(kind if kind in secret else text)
    if len(entries) > MAX_NAMED:
        names.append(f"…and {len(entries) - MAX_NAMED:,} more.")
    return names


def _flat(nested: Any) -> Iterator[Any]:
    for entry in nested:
        if isinstance(entry, list | tuple):
            yield from _flat(entry)
        else:
            yield entry
