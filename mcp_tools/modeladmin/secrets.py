"""What no admin tool shows or reaches, whatever the admin does."""

import io
import re
import zipfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from django.apps import apps
from django.contrib.admin.utils import NotRelationField, get_fields_from_path
from django.contrib.auth.base_user import AbstractBaseUser
from django.contrib.auth.hashers import get_hashers_by_algorithm
from django.core.exceptions import FieldDoesNotExist, PermissionDenied
from django.db import connections

from mcp_tools.declarations.django_forms.schemas import is_masked, widget_of
from mcp_tools.models.coordination import Event

# With these models an agent could issue itself a credential, or approve its own call.
_PACKAGES = (
    "mcp_tools.",
    "oauth2_provider.",
    "django.contrib.sessions.",
    "rest_framework.authtoken.",
    "rest_framework_simplejwt.",
    "knox.",
)

MIN_SECRET_LENGTH = 8  # A shorter value would be found in a file by chance.


@cache
def secret_models() -> frozenset[Any]:
    """With their proxies and subclasses, and any other model of the same table."""
    models = apps.get_models(include_auto_created=True)
    tables = {
        model._meta.db_table
        for model in models
        if any(base.__module__.startswith(_PACKAGES) for base in model.__mro__)
    }
    return frozenset(model for model in models if model._meta.db_table in tables)


def is_secret_model(model: Any) -> bool:
    return model in secret_models()


def fields_along(model: Any, name: Any) -> list[Any]:
    """Empty for a column that is a method or a function."""
    try:
        return get_fields_from_path(model, name) if isinstance(name, str) else []
    except (FieldDoesNotExist, NotRelationField):
        return []


def is_secret_path(model: Any, name: Any) -> bool:
    """Whether a column or field is a user's password, or leads to a secret model."""
    return any(
        is_secret_model(field.related_model)
        or (field.name == "password" and issubclass(field.model, AbstractBaseUser))
        for field in fields_along(model, name)
    )


def is_secret_field(field: Any) -> bool:
    shows_a_hash = getattr(widget_of(field), "read_only", False)  # As the admin itself tells.
    return is_masked(field) or shows_a_hash or leads_to_secret(field)


def leads_to_secret(field: Any) -> bool:
    return is_secret_model(getattr(getattr(field, "queryset", None), "model", None))


def is_hash(value: Any) -> bool:
    if not isinstance(value, str) or value.count("$") < 2:
        return False
    return value.partition("$")[0] in get_hashers_by_algorithm()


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
    refusals: list[PermissionDenied] = []

    def guard(execute: Any, sql: Any, *args: Any) -> Any:
        if found := _table_names().search(str(sql)):
            message = f"The action uses the table {found[1]}, which is closed to agents."
            refusals.append(PermissionDenied(f"{message} Run it in a browser."))
            raise refusals[0]
        return execute(sql, *args)

    with ExitStack() as stack:
        for connection in connections.all():
            stack.enter_context(connection.execute_wrapper(guard))
        yield
    if refusals:
        raise refusals[0]


@cache
def _table_names() -> re.Pattern[str]:
    # An event is how the site's own code tells clients that a resource changed.
    tables = {model._meta.db_table for model in secret_models()} - {Event._meta.db_table}
    return re.compile(rf"\b({'|'.join(map(re.escape, tables))})\b", re.IGNORECASE)
