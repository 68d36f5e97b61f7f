"""The README's steps, in an empty environment and a project made by startproject.

The project also accepts DRF's own tokens, and finally drops our tables, as the guides describe.
"""

import json
import os
import subprocess
import sys
import zipfile

import pytest

from tests.support.docs import block_of
from tests.support.http import SESSION, OverSocket
from tests.support.services import free_port, wait_for_port
from tests.support.sites import ROOT

pytestmark = pytest.mark.install

ENV = {k: v for k, v in os.environ.items() if k not in ("DJANGO_SETTINGS_MODULE", "PYTHONPATH")}
SEED = "User.objects.create_superuser('owner'); Group.objects.create(name='Packers')"
TABLES = "from django.db import connection; print(connection.introspection.table_names())"
API = """
from rest_framework.decorators import api_view
from rest_framework.response import Response

@api_view()
def me(request):
    "Who is signed in."
    return Response({"name": request.user.username})

urlpatterns += [path("api/me/", me, name="me")]
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_serves_a_tool_in_a_new_project(tmp_path, source):
    python, port = tmp_path / "env/bin/python", free_port()

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=ENV, text=True)

    def append(name, marker):
        with (tmp_path / name).open("a") as file:
            file.write(block_of("README.md", "python", marker))

    run(sys.executable, "-m", "venv", "env")
    # Older versions of pip refuse a named requirement whose URL has no host.
    package = f"django-mcp-tools[drf] @ git+{ROOT.as_uri().replace('//', '//localhost', 1)}"
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT)
        (package,) = tmp_path.glob("*.whl")
        names = zipfile.ZipFile(package).namelist()
        assert all(name.startswith(("mcp_tools/", "django_mcp_tools-")) for name in names)
        shipped = ["py.typed", "migrations/0001_initial.py", "static/mcp_tools/admin.css"]
        assert {
            f"mcp_tools/{name}" for name in [*shipped, "templates/mcp_tools/consent.html"]
        } <= set(names)
    run(python, "-m", "pip", "install", "--quiet", package)
    run(python, "-m", "django", "startproject", "mysite", ".")
    run(python, "manage.py", "startapp", "any_app")
    with (tmp_path / "mysite/settings.py").open("a") as settings:
        settings.write("INSTALLED_APPS += ['any_app']\n")
    append("mysite/settings.py", "# settings.py")
    append("mysite/urls.py", "# urls.py")
    for marker in ("# any_app/tools.py", "register_admin()"):
        append("any_app/tools.py", marker)
    if source == "git":  # The wheel is installed without the extra.
        append("any_app/tools.py", "register_api(")
        with (tmp_path / "mysite/urls.py").open("a") as urls:
            urls.write(API)
        with (tmp_path / "mysite/settings.py").open("a") as settings:
            settings.write("INSTALLED_APPS += ['rest_framework.authtoken']\n")
            settings.write(block_of("docs/clients.md", "python", "AUTHENTICATION_CLASSES"))
    run(python, "manage.py", "check", "--fail-level", "WARNING")
    run(python, "manage.py", "migrate")
    run(python, "manage.py", "shell", "-c", SEED)
    assert "find_groups" in run(python, "manage.py", "mcp", "list")
    token = run(python, "manage.py", "mcp", "token", "owner").strip()

    command = [python, "manage.py", "runserver", "--noreload", f"127.0.0.1:{port}"]
    with subprocess.Popen(command, cwd=tmp_path, env=ENV) as server:
        try:
            assert wait_for_port(port, server)
            client = OverSocket(token=token, port=port).on(SESSION)
            assert json.loads(client.text("find_groups", name="pack")) == [
                {"id": 1, "name": "Packers"}
            ]
            assert '"count":1' in client.text("list_auth_group")
            assert "add_auth_group" not in client.tools()
            if source == "git":
                assert json.loads(client.text("get_me")) == {"name": "owner"}
                key = run(python, "manage.py", "drf_create_token", "owner").split()[2]
                client = OverSocket(port=port, headers={"Authorization": f"Token {key}"})
                assert json.loads(client.on(SESSION).text("get_me")) == {"name": "owner"}
        finally:
            server.terminate()

    run(python, "manage.py", "migrate", "mcp_tools", "zero")
    tables = run(python, "manage.py", "shell", "-c", TABLES)
    assert "auth_user" in tables and "mcp_tools" not in tables
