"""What the parent of every fork has imported. None of it may read Django's settings."""

import gc
from importlib import import_module

from django.conf import settings

MODULES = [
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

for name in MODULES:
    import_module(name)
assert not settings.configured
gc.freeze()  # Or each fork's collector would visit all of this, and so copy it.
