"""The steps of the docs, pasted into a project made by startproject."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

from django.contrib.auth.views import LoginView
from django.core.checks import run_checks
from django.urls import include, path

from mcp_tools.oauth import keep_opener
from tests.live.test_oauth import Person, sign_in_with_the_sdk
from tests.support.docs import block_of, blocks_of
from tests.support.services import free_port, wait_for_port

ENV = {k: v for k, v in os.environ.items() if k not in ("DJANGO_SETTINGS_MODULE", "PYTHONPATH")}
SEED = """
user = User.objects.create_user("clerk@example.com", password="clerk")
user.user_permissions.add(Permission.objects.get(codename="view_group"))
Group.objects.create(name="Packers")
"""


@contextmanager
def serving(folder, page):
    """A new project with the README's steps and those of one more page. Yields its URL."""

    def run(*command):
        subprocess.run([sys.executable, *command], cwd=folder, env=ENV, check=True)

    def append(name, text):
        with (folder / name).open("a") as file:
            file.write(text)

    run("-m", "django", "startproject", "mysite", ".")
    run("manage.py", "startapp", "any_app")
    append("mysite/settings.py", "INSTALLED_APPS += ['any_app']\n")
    append("any_app/tools.py", block_of("README.md", "python", "# any_app/tools.py"))
    for each in ("README.md", page):
        for name in ("settings.py", "urls.py"):
            blocks = [block for block in blocks_of(each, "python") if f"# {name}" in block]
            append(f"mysite/{name}", "".join(blocks[:1]))
    run("manage.py", "check", "--fail-level", "WARNING")
    run("manage.py", "migrate", "--verbosity", "0")
    run("manage.py", "shell", "-c", SEED)
    port = free_port()
    command = [sys.executable, "manage.py", "runserver", "--noreload", f"127.0.0.1:{port}"]
    with subprocess.Popen(command, cwd=folder, env=ENV) as server:
        try:
            assert wait_for_port(port, server)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def test_oauths_steps_lead_from_a_bare_url_to_a_call(tmp_path):
    with serving(tmp_path, "docs/oauth.md") as site:
        person, found = sign_in_with_the_sdk(f"{site}/mcp", "find_groups", name="pack")
        assert json.loads(found) == [{"id": 1, "name": "Packers"}]
        assert person.granted == [{"mcp:read", "mcp:write"}]
        assert "find_groups" in person.browser.get(f"{site}/connected-apps/").text


def test_connected_apps_works_without_oauth(tmp_path):
    with serving(tmp_path, "docs/connected-apps.md") as site:
        command = [sys.executable, "manage.py", "mcp", "token", "clerk@example.com"]
        subprocess.run(command, cwd=tmp_path, env=ENV, check=True, capture_output=True)
        person = Person()
        login = person.browser.get(f"{site}/connected-apps/", follow_redirects=True)
        form = person.fields(login) | {"username": "clerk@example.com", "password": "clerk"}
        page = person.browser.post(login.url, data=form, follow_redirects=True)
        assert "Command line" in page.text
        form = person.fields(page) | {"withdraw": "token-1"}
        page = person.browser.post(page.url, data=form, follow_redirects=True)
        assert "has been withdrawn" in page.text and "Command line" not in page.text


def test_a_login_page_with_no_template_is_reported(settings):
    class Routes:
        urlpatterns = [path("", include("mcp_tools.oauth.urls"))]
        urlpatterns += [path("login/", keep_opener(LoginView.as_view()), name="login")]

    assert "mcp_tools.W024" not in [problem.id for problem in run_checks(tags=["mcp_tools"])]
    settings.ROOT_URLCONF = Routes
    assert "mcp_tools.W024" in [problem.id for problem in run_checks(tags=["mcp_tools"])]
