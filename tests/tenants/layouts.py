"""Sites that use django-tenants, each with the tenants north and south."""

import json
from contextlib import contextmanager

import httpx2
import pytest

from tests.site.settings import MIDDLEWARE
from tests.support.http import OverSocket
from tests.support.sites import ON_POSTGRES

needs_postgres = pytest.mark.skipif(not ON_POSTGRES, reason="needs PostgreSQL: make test-services")

BY_HOST = "django_tenants.middleware.main.TenantMainMiddleware"
CUSTOMERS = ["django_tenants", "tests.tenants.customers"]
MEMOS, OURS = ["tests.tenants.memos"], ["mcp_tools"]
USERS = [f"django.contrib.{name}" for name in ("contenttypes", "auth", "admin", "sessions")]

OWN = {"SHARED_APPS": CUSTOMERS + USERS, "TENANT_APPS": MEMOS + USERS + OURS}
SHARED = {"SHARED_APPS": CUSTOMERS + USERS + OURS, "TENANT_APPS": MEMOS}
INVALID = {"SHARED_APPS": CUSTOMERS + USERS + OURS, "TENANT_APPS": MEMOS + USERS}


def by_type(**apps):
    types = {kind: {"APPS": each, "URLCONF": "tests.tenants.urls"} for kind, each in apps.items()}
    return {
        "HAS_MULTI_TYPE_TENANTS": True,
        "MULTI_TYPE_DATABASE_FIELD": "kind",
        "TENANT_TYPES": types,
    }


def settings_for(layout, *, apps=(), **others):
    return {
        "INSTALLED_APPS": [*CUSTOMERS, *USERS, "django.contrib.messages", *OURS, *MEMOS, *apps],
        "MIDDLEWARE": [BY_HOST, *MIDDLEWARE],
        "DATABASE": {"ENGINE": "django_tenants.postgresql_backend"},
        "DATABASE_ROUTERS": ["django_tenants.routers.TenantSyncRouter"],
        "TENANT_MODEL": "customers.Customer",
        "TENANT_DOMAIN_MODEL": "customers.Domain",
        "AUTH_USER_MODEL": "auth.User",
        "ROOT_URLCONF": "tests.tenants.urls",
        "ALLOWED_HOSTS": ["south.localhost", ".localhost"],
        "MCP_TOOLS": {"MAX_EMBEDDED_FILE_SIZE": 0},
        "SKIP_MIDDLEWARE": others.get("MIDDLEWARE", [BY_HOST]),
        **layout,
        **others,
    }


@contextmanager
def prepared(sites, layout, *, migrate=False, **others):
    if not migrate:  # Tables are made sooner straight from the models.
        labels = ["admin", "auth", "contenttypes", "sessions", "mcp_tools", "django_tasks_database"]
        others["MIGRATION_MODULES"] = dict.fromkeys(labels)
    with sites(empty=True, **settings_for(layout, **others)) as site:
        site.tokens = json.loads(site.python("-m", "tests.tenants.customers.prepare"))
        yield site


def client(server, tenant, token_of=None):
    token = server.site.tokens[token_of or tenant]
    return OverSocket(token=token, port=server.port, headers={"Host": f"{tenant}.localhost"})


def browser(server, tenant, username="bob"):
    host = {"Host": f"{tenant}.localhost"}
    http = httpx2.Client(base_url=server.url, headers=host, timeout=60, trust_env=False)
    http.get("/admin/login/")
    http.headers["X-CSRFToken"] = http.cookies["csrftoken"]
    http.post("/admin/login/", data={"username": username, "password": username})
    http.headers["X-CSRFToken"] = http.cookies["csrftoken"]
    return http


def in_tenant(tenant, *arguments):
    return ["-m", "django", "tenant_command", "mcp", *arguments, f"--schema={tenant}"]


def command(site, tenant, *arguments):
    return site.python(*in_tenant(tenant, *arguments))


def failure(site, *arguments):
    done = site.sites.parent_of(site).complete(arguments, env=site.env)
    assert done.returncode == 1, done.stdout
    return done.stderr


def holders(site, text):
    """The tenants that have this memo."""
    query = "SELECT '{0}' FROM {0}.memos_memo WHERE text = '{1}'"
    return site.sql(" UNION ALL ".join(query.format(each, text) for each in ("north", "south")))
