"""django-tenants: which tenant some work belongs to."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from django.apps import apps
from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections


@cache
def is_installed() -> bool:
    return apps.is_installed("django_tenants")


def current() -> str:
    """The name of the active tenant's schema, or "" without django-tenants."""
    return str(_connection().schema_name) if is_installed() else ""


@contextmanager
def activated(key: str) -> Iterator[None]:
    """Work in the tenant that current() named. An empty key changes nothing."""
    if not key or not is_installed() or key == current():
        yield
        return
    connection = _connection()
    previous = connection.tenant
    connection.set_tenant(apps.get_model(settings.TENANT_MODEL).objects.get(schema_name=key))
    try:
        yield
    finally:
        connection.set_tenant(previous)


def _connection() -> Any:
    return connections[getattr(settings, "TENANT_DB_ALIAS", DEFAULT_DB_ALIAS)]
