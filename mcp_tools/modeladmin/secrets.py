"""What the secrets policy cannot see for itself: a user's own form, and what an action does."""

import io
import re
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from django.contrib.auth.hashers import get_hashers_by_algorithm
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet

from mcp_tools.database import watcher
from mcp_tools.declarations.django_forms.schemas import is_masked, widget_of
from mcp_tools.models.coordination import Event
from mcp_tools.secrets.policy import is_secret_model, secret_fields, secret_models

MIN_SECRET_LENGTH = 8  # A shorter value would be found in a file by chance.


def is_secret_input(form: Any, name: Any) -> bool:
    if (field := form.fields.get(name)) is None:  # It is read-only, so the form has dropped it.
        return getattr((form._meta.widgets or {}).get(name), "input_type", None) == "password"
    shows_a_hash = getattr(widget_of(field), "read_only", False)  # As the admin itself tells.
    return is_masked(field) or shows_a_hash or leads_to_secret(field)


def leads_to_secret(field: Any) -> bool:
    return is_secret_model(getattr(getattr(field, "queryset", None), "model", None))


def is_hash(value: Any) -> bool:
    if not isinstance(value, str) or value.count("$") < 2:
        return False
    return value.partition("$")[0] in get_hashers_by_algorithm()


def secrets_in(rows: "QuerySet[Any]") -> set[str]:
    """They are read as instances, so that the result mask learns them too."""
    fields = secret_fields(rows.model)
    values = [getattr(row, field.attname) for row in (rows if fields else ()) for field in fields]
    return {text for text in map(str, values) if len(text) >= MIN_SECRET_LENGTH}


def refuse_secrets_in(content: bytes, secrets: Collection[str]) -> None:
    """Raises PermissionDenied. A workbook is a zip file, so its members are searched too."""
    parts = [content]
    if zipfile.is_zipfile(io.BytesIO(content)):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            # The first flag marks a member that is encrypted.
            parts += [archive.read(each) for each in archive.infolist() if not each.flag_bits & 1]
    if any(secret.encode() in part for part in parts for secret in secrets):
        raise PermissionDenied(
            "The action's result holds a password or another masked value, so it was withheld, "
            "and the action's changes to the database were undone. Leave that column out "
            "if the action lets you, or run it in a browser."
        )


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
