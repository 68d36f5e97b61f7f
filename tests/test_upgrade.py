"""What each release stored still works after an upgrade to this code."""

import json
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support.http import SESSION, OverSocket, text_of
from tests.support.services import free_port, wait_for_port
from tests.support.sites import ROOT
from tests.test_install import ENV

pytestmark = pytest.mark.install

FIRST, SECOND = "afe01b4", "534566a"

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
DUMP = """
import json
from django.apps import apps

configs = map(apps.get_app_config, ["mcp_tools", "oauth2_provider"])
models = [model for each in configs for model in each.get_models() if not model._meta.proxy]
print(json.dumps({
    f"{model.__name__} {row[model._meta.pk.attname]}": row
    for model in models for row in model._base_manager.values()
}, default=str))
"""
STORED_TOOLS = '''
from django.contrib.auth.models import Group, User
from pydantic import SecretStr

from mcp_tools import tool
from mcp_tools.modeladmin import register_admin

register_admin(models=[Group], writes=True, options={"change_*": {"approval": True}})


@tool(name="rename_rehearsed", approval=True, rehearse=True)
@tool
def rename(old: str, new: str) -> int:
    """Write."""
    return Group.objects.filter(name=old).update(name=new)


@tool(approval=True)
def set_password(password: SecretStr) -> None:
    """Take a secret."""
    user = User.objects.get(username="owner")
    user.set_password(password.get_secret_value())
    user.save()
'''
STORED_SEED = """
User.objects.create_superuser("owner"), User.objects.create_superuser("approver")
Group.objects.bulk_create([Group(name=name) for name in "abcde"])
"""
APPROVE_WITHOUT_RUNNING = """
from unittest import mock
from mcp_tools.testing import MCPClient

with mock.patch("mcp_tools.stored.queue.enqueue"):
    MCPClient(User.objects.get(username="approver")).approve(%r)
"""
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


class Project:
    """A new project on a release, in an environment of its own."""

    def __init__(self, folder, release, database_url, tools):
        self.folder, self.python, self.port = folder, folder / "env/bin/python", free_port()
        self.run(sys.executable, "-m", "venv", "env")
        self.run("git", "clone", "--quiet", "--no-checkout", ROOT, "released")
        self.run("git", "-C", "released", "checkout", "--quiet", release)
        self.pip("install", "./released[oauth]", "dj-database-url", "psycopg[binary]", "uvicorn")
        self.run(self.python, "-m", "django", "startproject", "mysite", ".")
        sources = {"settings.py": SETTINGS % database_url, "urls.py": URLS, "tools.py": tools}
        for name, text in sources.items():
            with (folder / "mysite" / name).open("a") as file:
                file.write(text)
        self.manage("migrate")

    def run(self, *command):
        return subprocess.check_output(command, cwd=self.folder, env=ENV, text=True).strip()

    def pip(self, *arguments):
        self.run(self.python, "-m", "pip", "--quiet", *arguments)

    def manage(self, *arguments):
        return self.run(self.python, "manage.py", *arguments)

    def shell(self, code):
        return self.manage("shell", "-v", "0", "-c", code)

    def serving(self, use):
        command = [
            self.python,
            "-m",
            "uvicorn",
            "--port",
            str(self.port),
            "mysite.asgi:application",
        ]
        with subprocess.Popen(command, cwd=self.folder, env=ENV) as server:
            try:
                assert wait_for_port(self.port, server)
                return use()
            finally:
                server.terminate()

    def upgrade(self):
        """Every value must read as it did. This gives the names of the models that had rows."""
        before = json.loads(self.shell(DUMP))
        self.pip("uninstall", "--yes", "django-mcp-tools")
        self.pip("install", f"{ROOT}[oauth]")
        self.shell("import mcp_tools.secrets")
        self.manage("migrate")
        after = json.loads(self.shell(DUMP))
        for key, fields in before.items():
            fields.pop("fingerprint", None)  # It was of the tool's source.
            fields.pop("form_digest", None)  # It has become a row of SpentState.
            assert {name: after[key][name] for name in fields} == fields
        return {key.split()[0] for key in before}


def test_every_row_token_session_and_pending_state_survives(tmp_path, sites):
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
        project.shell(announce)
        assert next(stream)["params"] == {"uri": "groups://count"}
        stream.close()

    announce = "from mcp_tools import registry; registry.resource_updated('groups://count')"
    with sites(empty=True) as site:
        project = Project(tmp_path, FIRST, site.url, TOOLS)
        revoked = project.shell(SEED)
        project.manage("mcp", "disable", "switched_off")
        reader = project.manage("mcp", "token", "owner", "--read-only", "--days", "1")
        client = OverSocket(token=project.manage("mcp", "token", "owner"), port=project.port)
        session, spent, pending = project.serving(fill)
        kinds = {"AccessToken", "Session", "SpentState", "Subscription", "ToolCall", "ToolSetting"}
        assert kinds <= project.upgrade()
        project.serving(check)


def test_recorded_changes_and_calls_that_await_approval_survive(tmp_path, sites):
    def start(tool, **arguments):
        return client.call(tool, **arguments)["structuredContent"]["call_id"]

    def fill():
        assert client.text("rename", old="a", new="A") == "1"
        return [
            start("rename_rehearsed", old="b", new="B"),
            start("rename_rehearsed", old="c", new="C"),
            start("change_auth_group", id=4, name="D"),
            start("set_password", password="kept-while-waiting"),
            start("rename_rehearsed", old="e", new="E"),
        ]

    def names():
        return "".join(site.sql("SELECT name FROM auth_group ORDER BY id"))

    with sites(empty=True) as site:
        project = Project(tmp_path, SECOND, site.url, STORED_TOOLS)
        project.shell(STORED_SEED)
        client = OverSocket(token=project.manage("mcp", "token", "owner"), port=project.port)
        approved, *waiting, stale = project.serving(fill)
        project.shell(APPROVE_WITHOUT_RUNNING % approved)
        assert "kept-while-waiting" in str(site.sql("SELECT arguments FROM mcp_tools_storedcall"))
        assert {"CallHistory", "Change", "StoredCall"} <= project.upgrade()

        stored = str(site.sql("SELECT arguments FROM mcp_tools_storedcall"))
        assert "kept-while-waiting" not in stored
        assert '"a" → "A"' in project.manage("mcp", "calls", "--object", "auth.Group:1")
        undo = [project.python, "manage.py", "mcp", "undo", "1", "--user", "owner"]
        refused = subprocess.run(undo, cwd=tmp_path, env=ENV, text=True, capture_output=True)
        assert "rename #1: It is from before the upgrade" in refused.stderr
        assert '"c" → "C"' in project.manage("mcp", "pending")
        project.shell(f"from mcp_tools.stored import worker; worker.run({approved!r})")
        site.sql("UPDATE auth_group SET name = 'x' WHERE id = 5")
        for call_id in waiting:
            project.manage("mcp", "approve", call_id, "--user", "approver")
        with suppress(subprocess.CalledProcessError):
            project.manage("mcp", "approve", stale, "--user", "approver")
        assert names() == "ABCDx" and stale in project.manage("mcp", "pending")
        check = "print(User.objects.get(username='owner').check_password('kept-while-waiting'))"
        assert project.shell(check) == "True"
