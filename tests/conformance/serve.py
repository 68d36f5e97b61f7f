"""Serves the official suite's fixtures, anonymous, at /mcp. Its one argument is the port."""

import os
import signal
import sys
import tempfile

import uvicorn
from django.core.asgi import get_asgi_application
from django.core.management import call_command

from mcp_tools.asgi import MCPRouter

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # So that the folder is removed.
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CONFORMANCE_DATABASE"] = os.path.join(folder, "db.sqlite3")
        os.environ["DJANGO_SETTINGS_MODULE"] = "tests.conformance.settings"
        application = MCPRouter(get_asgi_application())
        call_command("migrate", verbosity=0)
        uvicorn.run(application, host="127.0.0.1", port=int(sys.argv[1]), access_log=False)
