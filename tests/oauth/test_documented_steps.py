"""The steps of the docs, pasted into a project made by startproject."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import httpx2
import pytest
from django.contrib.auth.views import LoginView
from django.core.checks import run_checks
from django.urls import include, path

from mcp_tools.oauth import keep_opener
from tests.live.test_oauth import Person, sign_in_with_the_sdk
from tests.support.docs import block_of, blocks_of
from tests.support.forks import libraries, run_python
from tests.support.services import free_port, wait_for_port

pytestmark = pytest.mark.install

ENV = {k: v for k, v in os.environ.items() if k not in ("DJANGO_SETTINGS_MODULE", "PYTHONPATH")}
QUICK_HASHES = "PASSWORD_HASHERS = ['django.contrib.auth.hashers.MD5PasswordHasher']\n"
SEED = """
user = User.objects.create_user("clerk@example.com", password="clerk")
user.user_permissions.add(Permission.objects.get(codename="view_group"))
Group.objects.create(name="Packers")
"""
TOOLKIT_SITE = {
    "settings.py": """
INSTALLED_APPS += ["oauth2_provider"]
OAUTH2_PROVIDER = {"SCOPES": {"orders": "Read your orders"}}
LOGIN_URL = "login"
""",
    "urls.py": """
from django.contrib.auth.views import LoginView
from mcp_tools.oauth import keep_opener
login = keep_opener(LoginView.as_view(template_name="mcp_tools/login.html"))
urlpatterns += [path("login/", login, name="login")]
""",
}
OWN_CLIENTS = """
for grant in ("password", "client-credentials"):
    Application.objects.create(
        client_id=grant, client_secret="s", client_type="confidential", user=user,
        authorization_grant_type=grant,
    )
"""
TOKEN = """
from django.core.management import call_command
call_command("mcp", "token", "clerk@example.com")
"""


@contextmanager
def serving(folders, page, before=None, comment="", seed=""):
    """A new project with the README's steps and those of one more page. Yields its URL.

    `comment` picks the page's steps by what follows the file's name in their first line.
    """
    folder = folders.mktemp("project")

    def run(*command):
        run_python(*command, cwd=folder, env=ENV)

    def append(name, text):
        with (folder / name).open("a") as file:
            file.write(text)

    run("-m", "django", "startproject", "mysite", ".")
    run("manage.py", "startapp", "any_app")
    append("mysite/settings.py", "INSTALLED_APPS += ['any_app']\n" + QUICK_HASHES)
    append("any_app/tools.py", block_of("README.md", "python", "# any_app/tools.py"))
    for name, text in (before or {}).items():
        append(f"mysite/{name}", text)
    for each, rest in (("README.md", ""), (page, comment)):
        for name in ("settings.py", "urls.py"):
            blocks = [block for block in blocks_of(each, "python") if f"# {name}{rest}" in block]
            append(f"mysite/{name}", "".join(blocks[:1]))
    # Not in a fork, as the pasted settings must be able to import us before anything else has.
    check = [sys.executable, "manage.py", "check", "--fail-level", "WARNING"]
    subprocess.run(check, cwd=folder, env=ENV, check=True)
    # Each project goes on from the last one's tables, as migrating takes long.
    database, migrated = folder / "db.sqlite3", folders.getbasetemp() / "project.sqlite3"
    if migrated.exists():
        shutil.copy(migrated, database)
    run("manage.py", "migrate")
    shutil.copy(database, migrated)
    run("manage.py", "shell", "-c", SEED + seed)
    port, log = free_port(), folder / "log"
    command = ["manage.py", "runserver", "--noreload", f"127.0.0.1:{port}"]
    with log.open("a") as output:
        server = libraries().fork(command, cwd=folder, env=ENV, stdout=output, stderr=output)
    try:
        assert wait_for_port(port, server)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        print(log.read_text())


# First, so that it is migrated without the toolkit, and the others need only add that.
def test_connected_apps_works_without_oauth(tmp_path_factory):
    with serving(tmp_path_factory, "docs/connected-apps.md", seed=TOKEN) as site:
        person = Person()
        login = person.browser.get(f"{site}/connected-apps/", follow_redirects=True)
        form = person.fields(login) | {"username": "clerk@example.com", "password": "clerk"}
        page = person.browser.post(login.url, data=form, follow_redirects=True)
        assert "Command line" in page.text
        form = person.fields(page) | {"withdraw": "token-1"}
        page = person.browser.post(page.url, data=form, follow_redirects=True)
        assert "Command line</bdi></b> has been withdrawn" in page.text
        assert page.text.count("Command line") == 1


def test_oauths_steps_lead_from_a_bare_url_to_a_call(tmp_path_factory):
    with serving(tmp_path_factory, "docs/oauth.md") as site:
        person, found = sign_in_with_the_sdk(f"{site}/mcp", "find_groups", name="pack")
        assert json.loads(found) == [{"id": 1, "name": "Packers"}]
        assert person.granted == [{"mcp:read", "mcp:write"}]
        assert "find_groups" in person.browser.get(f"{site}/connected-apps/").text


def test_a_site_that_uses_the_toolkit_keeps_its_clients(tmp_path_factory):
    with (
        serving(tmp_path_factory, "docs/oauth.md", TOOLKIT_SITE, ", ", OWN_CLIENTS) as site,
        httpx2.Client(base_url=site, trust_env=False) as http,
    ):

        def post(url, client, secret="s", **form):
            return http.post(url, data=form, auth=(client, secret))

        login = {"username": "clerk@example.com", "password": "clerk"}
        users = post("/o/token/", "password", grant_type="password", **login).json()
        own = post("/o/token/", "client-credentials", grant_type="client_credentials").json()
        assert users["scope"] == own["scope"] == "orders"
        token = users["access_token"]
        assert post("/o/introspect/", "client-credentials", token=token).json()["active"]
        stranger = http.post("/oauth/register/", json={"redirect_uris": ["https://a.example/"]})
        stranger = stranger.json()["client_id"], stranger.json()["client_secret"]
        assert post("/o/introspect/", *stranger, token=token).status_code == 403
        assert post("/oauth/revoke/", *stranger, token=token).status_code == 200
        post("/o/revoke_token/", "password", token=token)
        assert not post("/o/introspect/", "client-credentials", token=token).json()["active"]

        metadata = http.get("/.well-known/oauth-authorization-server").json()
        assert (metadata["issuer"], metadata["token_endpoint"]) == (site, f"{site}/oauth/token/")
        person, found = sign_in_with_the_sdk(f"{site}/mcp", "find_groups", name="pack")
        assert "Packers" in found
        assert "cannot go on" in person.browser.get(f"{site}/o/authorize/").text
        assert 'href="/o/applications/' in person.browser.get(f"{site}/o/applications/").text


def test_a_login_page_with_no_template_is_reported(settings):
    class Routes:
        urlpatterns = [path("", include("mcp_tools.oauth.urls"))]
        urlpatterns += [path("login/", keep_opener(LoginView.as_view()), name="login")]

    assert "mcp_tools.W024" not in [problem.id for problem in run_checks(tags=["mcp_tools"])]
    settings.ROOT_URLCONF = Routes
    assert "mcp_tools.W024" in [problem.id for problem in run_checks(tags=["mcp_tools"])]
