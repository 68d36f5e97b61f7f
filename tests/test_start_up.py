"""Every command and worker of a project pays for what django.setup() imports."""

import subprocess
import sys

PROGRAM = """
import sys, django
from django.conf import settings

contrib = ["admin", "auth", "contenttypes", "messages", "sessions"]
settings.configure(INSTALLED_APPS=[*(f"django.contrib.{each}" for each in contrib), "mcp_tools"])
django.setup()
print(*sys.modules)
"""


def test_setting_up_django_leaves_the_server_unimported():
    modules = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).split()
    assert "mcp_tools.admin" in modules
    assert not {"cryptography", "mcp_types", "mcp_tools.calls.pipeline"}.intersection(modules)
