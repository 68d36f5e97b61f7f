"""django-tenants: which tenant some work belongs to, and whether our tables may serve it.

On a thread, the tenant is its connection's. An event loop has no connection, so there it is the
one that was carried in. Without django-tenants, everything here does nothing.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, wraps
from importlib import import_module
from typing import Any, ParamSpec, TypeVar

from asgiref.sync import sync_to_async
from django.apps import apps
from django.conf import settings
from django.contrib.auth import get_user_model
from django.core.management import CommandError
from django.db import connections
from django.http import HttpResponseServerError

P = ParamSpec("P")
T = TypeVar("T")

_OAUTH_MODELS = ["access_token", "application", "grant", "refresh_token"]
_NOTHING: AbstractContextManager[None] = nullcontext()

_carried: ContextVar[Any] = ContextVar("tenant", default=None)


@cache
def is_installed() -> bool:
    return apps.is_installed("django_tenants") and hasattr(_connection(), "set_tenant")


def current() -> str:
    """The name of the active tenant's schema, or "" without django-tenants."""
    return str(active().schema_name) if is_installed() else ""


def active() -> Any:
    """The tenant itself, or None without django-tenants."""
    if not is_installed():
        return None
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return _connection().tenant
    return _carried.get() or _stand_in(_public())


def home() -> str:
    """The active tenant if it has users, tokens and switches of its own, or else ""."""
    if not is_installed() or is_public():
        return ""
    return current() if _has(_type_of(active()), "mcp_tools") else ""


def is_public() -> bool:
    return is_installed() and current() == _public()


def shares_tables() -> bool:
    """Whether our tables here may also hold other tenants' rows."""
    return is_installed() and not home()


def is_undecided() -> bool:
    """Whether this is the public schema, whose users a site's middleware may yet give a tenant."""
    return is_public() and not all(_has(each, "mcp_tools") for each in _types())


# Moving between tenants and threads.


def activated(tenant: Any) -> AbstractContextManager[None]:
    """Work in a tenant, as active() or current() gave it. None and "" change nothing."""
    return _activated(tenant) if tenant and is_installed() else _NOTHING


@contextmanager
def _activated(tenant: Any) -> Iterator[None]:
    previous = active()
    if isinstance(tenant, str):
        tenant = previous if tenant == previous.schema_name else _find(tenant)
    try:
        _set(tenant)
        yield
    finally:
        _set(previous)


def bound(work: Callable[P, T]) -> Callable[P, T]:
    """`work`, for another thread. It runs in this tenant, and leaves that thread as it found it."""
    if (tenant := active()) is None:
        return work

    def in_tenant(*args: P.args, **kwargs: P.kwargs) -> T:
        with _activated(tenant):
            return work(*args, **kwargs)

    return in_tenant


def carried() -> AbstractContextManager[None]:
    """An event loop that is started inside this has this thread's tenant."""
    return _carrying() if is_installed() else _NOTHING


@contextmanager
def _carrying() -> Iterator[None]:
    token = _carried.set(_with_type(active()))
    try:
        yield
    finally:
        _carried.reset(token)


async def carry_into_view() -> None:
    """Give an async view the tenant that middleware left on the request's thread."""
    if is_installed():
        _carried.set(await sync_to_async(lambda: _with_type(active()))())


def enter(tenant: Any) -> None:
    """For the rest of the request, as a tenant's middleware does."""
    _set(tenant)
    if _carried.get():
        _carried.set(tenant)


@contextmanager
def for_command() -> Iterator[None]:
    """Raises CommandError where nothing may be served."""
    if reason := refusal():
        raise CommandError(reason)
    address()  # An event loop could not make its query.
    with carried():
        yield


def address() -> tuple[str, str]:
    """The host and the start of the path by which middleware finds the tenant. Either may be "".

    Only the first call for a tenant makes a query.
    """
    if (tenant := active()) is None:
        return "", ""
    if not hasattr(tenant, "mcp_domain"):
        domains = _utils().get_tenant_domain_model()._default_manager.order_by("-is_primary", "pk")
        own = domains.filter(tenant__schema_name=tenant.schema_name)
        tenant.mcp_domain = own.values_list("domain", flat=True).first() or ""
    if (folder := _utils().get_subfolder_prefix()) and not is_public():
        return "", f"/{folder}/{tenant.mcp_domain}"
    return tenant.mcp_domain, ""


# Where the tables are.


def refusal() -> str:
    """Why nothing may be served in the active schema, or "" if it may."""
    if not is_installed():
        return ""
    if problem := layout_problem():
        return problem
    if _schema_of("mcp_tools", _type_of(active())) is None:
        return (
            f"mcp_tools has no tables in the schema {current()!r}. Use the address of a tenant "
            "that has them, or `manage.py tenant_command mcp`."
        )
    return ""


def guarded(view: Callable[..., Any]) -> Callable[..., Any]:
    """A sync view that answers with the refusal, where there is one."""

    @wraps(view)
    def unless_refused(*args: Any, **kwargs: Any) -> Any:
        if reason := refusal():
            return HttpResponseServerError(reason, content_type="text/plain")
        return view(*args, **kwargs)

    return unless_refused


@cache
def layout_problem() -> str:
    """A token names its user by id, and so does nearly every other row of ours."""
    if not is_installed():
        return ""
    users = get_user_model()._meta.app_label
    for kind in [*_types(), _public()]:
        if _schema_of("mcp_tools", kind) is None:
            continue
        for label in _apps_with_credentials():
            if _schema_of(label, kind) != _schema_of(users, kind):
                return (
                    f"With django-tenants, the tables of {label!r} must be in the same schema as "
                    "the users, or one tenant's token could act as another tenant's user. List it "
                    f"wherever {apps.get_app_config(users).name!r} is listed in {_setting()}, and "
                    "nowhere else."
                )
    return ""


def _apps_with_credentials() -> list[str]:
    if not apps.is_installed("oauth2_provider"):
        return ["mcp_tools"]
    toolkit = import_module("oauth2_provider.models")  # Its models can be swapped.
    models = [getattr(toolkit, f"get_{name}_model")() for name in _OAUTH_MODELS]
    return ["mcp_tools", *(model._meta.app_label for model in models)]


def _schema_of(label: str, kind: str | None) -> str | None:
    """Where a type of tenant finds an app's tables. Its own come ahead of the public ones."""
    return next((each for each in (kind, _public()) if _has(each, label)), None)


@cache
def _has(kind: str | None, label: str) -> bool:
    if _utils().has_multi_type_tenants():
        listed = settings.TENANT_TYPES.get(kind, {}).get("APPS", ())  # type: ignore[misc]
    else:
        listed = getattr(settings, "SHARED_APPS" if kind == _public() else "TENANT_APPS")
    router = import_module("django_tenants.routers").TenantSyncRouter()
    return bool(router.app_in_list(label, listed))


def _types() -> list[str]:
    """Of the tenants. The public schema's type is its own name."""
    if not _utils().has_multi_type_tenants():
        return ["pg_tenant"]  # No schema can have this name.
    return [each for each in _utils().get_tenant_types() if each != _public()]


def _type_of(tenant: Any) -> str | None:
    if tenant.schema_name == _public():
        return _public()
    if not _utils().has_multi_type_tenants():
        return _types()[0]
    kind: str | None = _with_type(tenant).get_tenant_type()
    return kind


def _with_type(tenant: Any) -> Any:
    """schema_context() makes a stand-in, which does not know its type."""
    has_types = _utils().has_multi_type_tenants() and tenant.schema_name != _public()
    if has_types and tenant.get_tenant_type() is None:
        tenant.tenant_type = _find(tenant.schema_name).get_tenant_type() or ""
    return tenant


def _setting() -> str:
    return "TENANT_TYPES" if _utils().has_multi_type_tenants() else "SHARED_APPS and TENANT_APPS"


def _find(name: str) -> Any:
    """The public schema may have no row, and a stored call may outlive its tenant's."""
    with _activated(_stand_in(_public())):
        rows = _utils().get_tenant_model()._default_manager.using(_connection().alias)
        return rows.filter(schema_name=name).first() or _stand_in(name)


def _set(tenant: Any) -> None:
    if (connection := _connection()).tenant is not tenant:  # It empties ContentType's cache.
        connection.set_tenant(tenant)


def _stand_in(name: str) -> Any:
    return import_module("django_tenants.postgresql_backend.base").FakeTenant(name)


def _public() -> str:
    return str(_utils().get_public_schema_name())


def _connection() -> Any:
    return connections[_utils().get_tenant_database_alias()]


@cache
def _utils() -> Any:
    return import_module("django_tenants.utils")
