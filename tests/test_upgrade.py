"""What the first release stored still works after an upgrade to this code."""

import json
import subprocess
import sys

import pytest

from tests.support.http import SESSION, OverSocket, text_of
from tests.support.services import free_port, wait_for_port
from tests.support.sites import ROOT
from tests.test_install import ENV

pytestmark = pytest.mark.install

RELEASE = "afe01b4"

SETTINGS = """
from mcp_tools.oauth import TOOLKIT_SETTINGS
import dj_database_url

DATABASES = {"default": dj_database_url.parse(%r)}
INSTALLED_APPS += ["oauth2_provider", "mcp_tools", "mysite"]
OAUTH2_PROVIDER = {**TOOLKIT_SETTINGS}
MCP_TOOLS = {
    "AUTHENTICATION_CLASSES": [
        "mcp_tools.auth.TokenAuthentication",
        "mcp_tools.oauth.authentication.OAuthAuthentication",
    ],
}
"""
URLS = """
from django.urls import include

urlpatterns += [path("", include("mcp_tools.urls")), path("", include("mcp_tools.oauth.urls"))]
"""
TOOLS = '''
from django.contrib.auth.models import Group
from pydantic import BaseModel

from mcp_tools import Context, Hint, resource, tool


class Name(BaseModel):
    text: str


@tool(confirm=True)
def add_group(prefix: str, ctx: Context) -> str:
    """Confirm, ask twice, and write."""
    name = ctx.ask("Name?", Name).data.text
    return ctx.ask("Sure?") and Group.objects.create(name=prefix + name).name


@tool(annotations=Hint.READ_ONLY)
def count_groups() -> int:
    """Read."""
    return Group.objects.count()


tool(count_groups, name="switched_off")
resource("groups://count", count_groups)
'''
SEED = """
from datetime import timedelta
from django.utils import timezone
from mcp_tools.models import AccessToken, ToolSetting
from oauth2_provider import models as oauth

user = User.objects.create_superuser("owner")
ToolSetting.objects.create(name="count_groups", title="Tally", guidance="Sparingly.")
token, secret = AccessToken.objects.issue(user, "lost")
token.revoke()
oauth.AccessToken.objects.create(
    user=user, token="from-oauth", scope="mcp:read", resource=["http://localhost/mcp"],
    expires=timezone.now() + timedelta(days=1),
)
print(secret)
"""
DUMP = ["manage.py", "dumpdata", "mcp_tools", "oauth2_provider"]
ANSWERS = [{"action": "accept"}, {"action": "accept", "content": {"text": "Packers"}}]
ANSWERS.append(ANSWERS[0])


def go_on(client, prefix, answers, asked=None):
    asked = asked or client.call("add_group", prefix=prefix)
    for answer in answers:
        retry = {
            "name": "add_group",
            "arguments": {"prefix": prefix},
            "requestState": asked["requestState"],
            "inputResponses": dict.fromkeys(asked["inputRequests"], answer),
        }
        reply = client.send("tools/call", retry).final
        asked = reply.get("result", reply)
    return asked


def test_every_row_token_session_and_pending_state_survives(tmp_path, sites):
    python, port = tmp_path / "env/bin/python", free_port()

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=ENV, text=True).strip()

    def append(name, text):
        with (tmp_path / "mysite" / name).open("a") as file:
            file.write(text)

    def serving(use):
        command = [python, "-m", "uvicorn", "--port", str(port), "mysite.asgi:application"]
        with subprocess.Popen(command, cwd=tmp_path, env=ENV) as server:
            try:
                assert wait_for_port(port, server)
                return use()
            finally:
                server.terminate()

    def fill():
        session = client.on(SESSION)
        session.result("resources/subscribe", {"uri": "groups://count"})
        assert session.text("count_groups") == "0"
        spent = go_on(client, "spent ", ANSWERS[:2])
        assert text_of(go_on(client, "spent ", ANSWERS[2:], spent)) == "spent Packers"
        return session, spent, [go_on(client, f"{n} ", ANSWERS[:n]) for n in range(3)]

    def check():
        tools = session.tools()
        assert list(tools) == ["add_group", "count_groups"]
        assert tools["count_groups"]["title"] == "Tally"
        for n, asked in enumerate(pending):
            assert text_of(go_on(client, f"{n} ", ANSWERS[n:], asked)) == f"{n} Packers"
        assert "already used" in go_on(client, "spent ", ANSWERS[2:], spent)["error"]["message"]
        assert list(client.but(token=reader).tools()) == ["count_groups"]
        assert "revoked" in client.but(token=revoked).send("tools/list").refusal[2]
        signed_in = client.but(token="from-oauth", headers={"Host": "localhost"})
        assert signed_in.text("count_groups") == "4"
        stream = session.listen()
        run(python, "manage.py", "shell", "-c", announce)
        assert next(stream)["params"] == {"uri": "groups://count"}
        stream.close()

    announce = "from mcp_tools import registry; registry.resource_updated('groups://count')"
    run(sys.executable, "-m", "venv", "env")
    run("git", "clone", "--quiet", "--no-checkout", ROOT, "released")
    run("git", "-C", "released", "checkout", "--quiet", RELEASE)
    others = ["dj-database-url", "psycopg[binary]", "uvicorn"]
    run(python, "-m", "pip", "install", "--quiet", "./released[oauth]", *others)
    run(python, "-m", "django", "startproject", "mysite", ".")
    with sites(empty=True) as site:
        append("settings.py", SETTINGS % site.url)
        append("urls.py", URLS)
        append("tools.py", TOOLS)
        run(python, "manage.py", "migrate")
        revoked = run(python, "manage.py", "shell", "-v", "0", "-c", SEED)
        run(python, "manage.py", "mcp", "disable", "switched_off")
        reader = run(python, "manage.py", "mcp", "token", "owner", "--read-only", "--days", "1")
        client = OverSocket(token=run(python, "manage.py", "mcp", "token", "owner"), port=port)
        session, spent, pending = serving(fill)
        before = json.loads(run(python, *DUMP))

        run(python, "-m", "pip", "uninstall", "--quiet", "--yes", "django-mcp-tools")
        run(python, "-m", "pip", "install", "--quiet", f"{ROOT}[oauth]")
        run(python, "-c", "import importlib.util as u; assert u.find_spec('mcp_tools.calls')")
        run(python, "manage.py", "migrate")
        after = {(row["model"], row["pk"]): row["fields"] for row in json.loads(run(python, *DUMP))}
        kinds = {"accesstoken", "session", "spentstate", "subscription", "toolcall", "toolsetting"}
        assert {f"mcp_tools.{kind}" for kind in kinds} <= {row["model"] for row in before}
        for row in before:
            kept = after[row["model"], row["pk"]]
            assert {name: kept[name] for name in row["fields"]} == row["fields"]
        serving(check)
