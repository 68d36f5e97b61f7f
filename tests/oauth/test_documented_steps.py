"""docs/oauth.md, pasted into a project made by startproject and followed in a browser's place."""

import json
import os
import subprocess
import sys

from tests.live.test_oauth import sign_in_with_the_sdk
from tests.support.docs import block_of
from tests.support.services import free_port, wait_for_port

ENV = {k: v for k, v in os.environ.items() if k not in ("DJANGO_SETTINGS_MODULE", "PYTHONPATH")}
SEED = (
    "User.objects.create_user('clerk@example.com', password='clerk'); Group(name='Packers').save()"
)


def test_they_lead_from_a_bare_url_to_a_call(tmp_path):
    def run(*command):
        subprocess.run([sys.executable, *command], cwd=tmp_path, env=ENV, check=True)

    def append(name, text):
        with (tmp_path / name).open("a") as file:
            file.write(text)

    run("-m", "django", "startproject", "mysite", ".")
    run("manage.py", "startapp", "any_app")
    append("mysite/settings.py", "INSTALLED_APPS += ['any_app']\n")
    append("any_app/tools.py", block_of("README.md", "python", "# any_app/tools.py"))
    for page in ("README.md", "docs/oauth.md"):
        for name in ("settings.py", "urls.py"):
            append(f"mysite/{name}", block_of(page, "python", f"# {name}"))
    run("manage.py", "check", "--fail-level", "WARNING")
    run("manage.py", "migrate", "--verbosity", "0")
    run("manage.py", "shell", "-c", SEED)

    port = free_port()
    command = [sys.executable, "manage.py", "runserver", "--noreload", f"127.0.0.1:{port}"]
    with subprocess.Popen(command, cwd=tmp_path, env=ENV) as server:
        try:
            assert wait_for_port(port, server)
            site = f"http://127.0.0.1:{port}"
            person, found = sign_in_with_the_sdk(f"{site}/mcp", "find_groups", name="pack")
            assert json.loads(found) == [{"id": 1, "name": "Packers"}]
            assert person.granted == [{"mcp:read", "mcp:write"}]
            assert "find_groups" in person.browser.get(f"{site}/connected-apps/").text
        finally:
            server.terminate()
