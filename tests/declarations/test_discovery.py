"""Start-up, in a process of its own."""

import os
import subprocess
import sys

import pytest

from tests.support.forks import libraries

START = """
import django, sys
from django.conf import settings
# With no database configured, any query at start-up would raise.
settings.configure(
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "mcp_tools", "shop"],
    MCP_TOOLS={"EXCLUDE_APPS": sys.argv[1:]},
)
django.setup()
from mcp_tools import registry
print(*sorted(registry.tools))
"""
TOOL = "from mcp_tools import tool\n@tool\ndef {}(): ...\n"


@pytest.fixture
def start(tmp_path):
    def start(files, *excluded, script=None):
        for name, text in {"__init__.py": "", **files}.items():
            (path := tmp_path / "shop" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        env = {key: value for key, value in os.environ.items() if key != "DJANGO_SETTINGS_MODULE"}
        if script is None:
            return libraries().complete(["-c", START, *excluded], cwd=tmp_path, env=env)
        # The other scripts are about what gets imported, so they need a new interpreter.
        command = [sys.executable, "-c", script, *excluded]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return start


def test_every_module_of_a_tools_package_is_imported(start):
    files = {
        "tools/__init__.py": TOOL.format("top"),
        "tools/orders.py": TOOL.format("inner"),
        "tools/tests.py": "raise RuntimeError",
    }
    assert start(files).stdout == "inner top\n"


def test_an_import_error_names_the_app_and_the_way_out(start):
    broken = {"tools.py": "import not_installed"}
    last = start(broken).stderr.partition("direct cause")[2]
    assert all(word in last for word in ("'shop'", "not_installed", "EXCLUDE_APPS"))
    assert start(broken, "shop").returncode == 0


def test_a_declaration_that_cannot_work_stops_start_up(start):
    done = start({"tools.py": "from mcp_tools import tool\n@tool\ndef find(since): ..."})
    assert "shop.tools.find: parameter 'since' has no type annotation" in done.stderr


def test_the_extras_are_optional(start):
    script = (
        "import sys; sys.modules.update(oauth2_provider=None, drf_spectacular=None)\n"
        + START.replace("    MCP_TOOLS", '    ROOT_URLCONF="shop.urls",\n    MCP_TOOLS')
        + "import mcp_tools.admin, mcp_tools.testing, mcp_tools.management.commands.mcp\n"
        + "from django.core import checks; checks.run_checks(include_deployment_checks=True)\n"
        + "print('checked', flush=True); import mcp_tools.drf"
    )
    urls = (
        "from mcp_tools import urls; from mcp_tools.oauth import urls as oauth\n"
        "urlpatterns = urls.urlpatterns + oauth.urlpatterns"
    )
    done = start({"tools.py": TOOL.format("plain"), "urls.py": urls}, script=script)
    assert done.stdout == "plain\nchecked\n", done.stderr
    assert "Install django-mcp-tools with its extra: [drf]" in done.stderr


def test_start_up_leaves_the_server_and_its_libraries_for_later(start):
    late = {"jsonschema", "mcp_types", "mcp_tools.server.dispatch", "rest_framework.serializers"}
    script = START.replace("APPS=[", 'APPS=["django.contrib.admin", ', 1)
    script += f"print(sorted(sys.modules.keys() & {late}))"
    tools = "from mcp_tools import Context, Hint, tool\n@tool(annotations=Hint.READ_ONLY)\n"
    done = start({"tools.py": f"{tools}def add(a: int, ctx: Context) -> dict: ..."}, script=script)
    assert done.stdout == "add\n[]\n", done.stderr
