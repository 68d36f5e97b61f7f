"""The parent of the processes of every site that has the same SITE_SETTINGS.

It has loaded the apps and the URLconf, as a server that preloads its application has.
"""

from importlib import import_module, reload

import django
from django.conf import settings
from django.db import connections

from tests.support.forks import execute, wait_to_be_forked

if __name__ == "__main__":
    django.setup()
    settings.LOGGING_CONFIG = None  # Or a fork's own setup() could disable the loggers made so far.
    for name in (settings.ROOT_URLCONF, "mcp_tools.asgi", "mcp_tools.management.commands.mcp"):
        import_module(name)
    assert not any(each.connection for each in connections.all(initialized_only=True))

    arguments = wait_to_be_forked()

    # These are all that sites with the same SITE_SETTINGS differ in.
    own = reload(import_module("tests.site.settings"))
    settings.FOLDER, settings.SECRET_KEY = own.FOLDER, own.SECRET_KEY
    settings.DATABASES["default"].update(own.DATABASES["default"])
    execute(arguments)
