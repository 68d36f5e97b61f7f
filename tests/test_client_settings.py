"""What `manage.py mcp config` and the admin give each client. tests/clients runs four of them."""

import asyncio
import html
import json
import re
import shlex
import subprocess
import sys
import tomllib
from io import StringIO

import mcp
import pytest
from django.core.management import CommandError, call_command

from tests.support.http import text_of
from tests.support.sites import ROOT


def config(*arguments):
    output = StringIO()
    call_command("mcp", "config", *arguments, stdout=output)
    return output.getvalue()


def words_in_sh(printed):
    return shlex.split(printed.removeprefix("In sh:\n").splitlines()[0])


def expected(url, token):
    """Each client's settings in its vendor's format, and how the client reads them."""
    headers = {"Authorization": f"Bearer {token}"}
    server = {"url": url, "headers": headers}
    add = ["--transport", "http", "django", url, "--header", f"Authorization: Bearer {token}"]
    return {
        "claude-code": (words_in_sh, ["claude", "mcp", "add", *add]),
        "codex": (
            tomllib.loads,
            {"mcp_servers": {"django": {"url": url, "http_headers": headers}}},
        ),
        "cursor": (json.loads, {"mcpServers": {"django": server}}),
        "gemini-cli": (words_in_sh, ["gemini", "mcp", "add", "--scope", "user", *add]),
        "opencode": (json.loads, {"mcp": {"django": {"type": "remote", **server}}}),
        "vscode": (json.loads, {"servers": {"django": {"type": "http", **server}}}),
        "windsurf": (
            json.loads,
            {"mcpServers": {"django": {"serverUrl": url, "headers": headers}}},
        ),
        "zed": (json.loads, {"context_servers": {"django": server}}),
    }


@pytest.mark.parametrize(
    "site, token",
    [("https://example.com", "secret"), ("https://évora.example/a b&c", 'it\'s "$HOME" \\ 🔑')],
)
@pytest.mark.parametrize("client", expected("", ""))
def test_settings_are_in_the_vendors_format(client, site, token):
    read, settings = expected(f"{site}/mcp", token)[client]
    assert read(config(client, "--url", site, "--token", token)) == settings


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["codex", "--user", "clerk@example.com"], "Give --token, not --user"),
        (["zed", "--url", "example.com"], "must start with https://"),
        (["claude-desktop", "--token", "secret"], "takes --user, and no --url or --token"),
        (["claude-desktop", "--url", "https://example.com"], "custom connector"),
        (["claude-desktop", "--user", "nobody"], "no user named 'nobody'"),
        (["claude-desktop", "--registry", "nope"], "no registry named 'nope'"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(db, arguments, message):
    with pytest.raises(CommandError, match=message):
        config(*arguments)


def test_claude_desktop_is_given_a_placeholder_without_a_user():
    server = json.loads(config("claude-desktop", "--registry", "staff"))["mcpServers"]["staff"]
    assert server["args"][-6:] == ["mcp", "serve", "--user", "YOUR_USERNAME", "--registry", "staff"]


@pytest.mark.parametrize("program", [["manage.py"], ["-m", "django"]])
@pytest.mark.install
def test_claude_desktop_can_start_the_project_from_anywhere(sites, tmp_path, program):
    with sites() as site:
        command = [sys.executable, *program, "mcp", "config", "claude-desktop"]
        printed = subprocess.check_output(
            [*command, "--user", "clerk@example.com"], cwd=ROOT, env={**site.env, "PYTHONPATH": ""}
        )
        server = json.loads(printed)["mcpServers"]["django"]
        # What a project reads from its environment is never printed: its owner adds that.
        assert server["env"].keys() == {"DJANGO_SETTINGS_MODULE", "PYTHONPATH"}
        env = {**server["env"], "DATABASE_URL": site.url}

        async def call():
            started = mcp.StdioServerParameters(**{**server, "env": env}, cwd=tmp_path)
            async with mcp.Client(mcp.stdio_client(started, errlog=sys.__stderr__)) as client:
                return await client.call_tool("describe_caller")

        assert json.loads(text_of(asyncio.run(call())))["user"] == "clerk@example.com"
    assert (str(ROOT / "manage.py") in server["args"]) == (program == ["manage.py"])


def test_the_admin_shows_every_client_and_none_of_the_servers_paths(client, boss):
    boss.email = "-o'neil<b>@example.com"
    boss.save()
    client.force_login(boss)
    page = client.get("/admin/mcp_tools/overview/", headers={"Host": "localhost"}).text
    shown = [html.unescape(text) for text in re.findall(r"<pre[^>]*>([^<]*)</pre>", page)]

    for key in expected("", ""):
        assert config(key, "--url", "http://localhost").rstrip() in shown
    assert str(ROOT) not in page and sys.executable not in page

    default, staff = [words_in_sh(text)[4:] for text in shown if "claude-desktop" in text]
    assert json.loads(config(*staff))["mcpServers"].keys() == {"staff"}
    server = json.loads(config(*default))["mcpServers"]["django"]
    assert server["args"][-1] == f"--user={boss.email}"


@pytest.mark.parametrize(
    "token, endings",
    [
        ("it's", ['"Authorization: Bearer it\'s"']),
        (
            "it's $5 & 10%",
            [
                """'Authorization: Bearer it'"'"'s $5 & 10%'""",
                "'Authorization: Bearer it''s $5 & 10%'",
                '^"Authorization: Bearer it\'s $5 ^& 10^%^"',
            ],
        ),
    ],
)
def test_a_command_suits_every_shell_or_is_given_for_each(token, endings):
    assert re.findall("--header (.*)", config("claude-code", "--token", token)) == endings
