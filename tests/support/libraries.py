"""What the parent of every fork has imported. None of it may read Django's settings."""

from importlib import import_module

from django.conf import settings

from tests.support.forks import execute, wait_to_be_forked

MODULES = [
    "tests.site",  # First, as it tunes the collector.
    "autobahn.twisted.websocket",
    "channels.layers",
    "django.contrib.admin",
    "django.contrib.admindocs.views",
    "django.contrib.postgres.fields",
    "django.core.management.commands.migrate",
    "django.db.backends.sqlite3.base",
    "django.test",
    "jsonschema",
    "jwcrypto.jwt",
    "mcp_tools",
    "mcp_types",
    "oauth2_provider.validators",
    "oauthlib.openid",
    "requests",
    "rest_framework.compat",
    "twisted.internet.asyncioreactor",
    "twisted.web.http",
    "uvicorn",
    "uvicorn.loops.auto",
    "uvicorn.protocols.http.auto",
    "uvicorn.protocols.websockets.auto",
    "uvloop",
]

if __name__ == "__main__":
    for name in MODULES:
        import_module(name)
    assert not settings.configured
    execute(wait_to_be_forked())
