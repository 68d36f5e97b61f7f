"""What the secrets policy cannot see for itself: a user's own form, and what an action does."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from django.core.exceptions import PermissionDenied

from mcp_tools.database import watcher
from mcp_tools.models.coordination import Event
from mcp_tools.protocol import JSON
from mcp_tools.schemas.forms import is_masked, widget_of
from mcp_tools.schemas.submissions import Submission, is_stored
from mcp_tools.secrets.masking import MASK, unmasked
from mcp_tools.secrets.policy import is_secret_model, secret_models


def is_secret_input(form: Any, name: Any) -> bool:
    if (field := form.fields.get(name)) is None:  # It is read-only, so the form has dropped it.
        return getattr((form._meta.widgets or {}).get(name), "input_type", None) == "password"
    shows_a_hash = getattr(widget_of(field), "read_only", False)  # As the admin itself tells.
    return is_masked(field) or shows_a_hash or leads_to_secret(field)


def without_masks(
    arguments: JSON, form: Any, names: Collection[Any], submission: Submission, path: str = ""
) -> JSON:
    """A field that is sent back as it was shown counts as left out. No mask is ever posted."""
    kept = dict(arguments)
    for name, value in arguments.items():
        if name not in names or MASK not in str(value):
            continue
        initial = form[name].initial if name in form.fields else None
        try:
            kept[name] = initial if value == MASK and is_stored(form) else unmasked(value, initial)
        except ValueError as error:
            submission.problems.append(f"{path}{name}: {error}")
        if kept[name] == initial:
            del kept[name]
    return kept


def leads_to_secret(field: Any) -> bool:
    return is_secret_model(getattr(getattr(field, "queryset", None), "model", None))


@contextmanager
def secrets_out_of_reach() -> Iterator[None]:
    """Raises PermissionDenied if the code inside queries a secret model, caught or not."""
    # An event is how the site's own code tells clients that a resource changed.
    tables = {model._meta.db_table for model in secret_models()} - {Event._meta.db_table}
    names = re.compile(rf"\b({'|'.join(map(re.escape, sorted(tables)))})\b", re.IGNORECASE)
    refusals: list[PermissionDenied] = []

    def guard(statement: watcher.Statement, run: Callable[[], Any]) -> Any:
        if found := names.search(statement.sql):
            message = f"The action uses the table {found[1]}, which is closed to agents."
            refusals.append(PermissionDenied(f"{message} Run it in a browser."))
            raise refusals[0]
        return run()

    with watcher.listening(guard):
        yield
    if refusals:
        raise refusals[0]
