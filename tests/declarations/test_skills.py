import base64
import hashlib
import io
import re

import pytest
from django.apps import apps
from django.contrib.auth.models import Permission
from django.core.management import CommandError, call_command
from django.urls import reverse
from django.utils.autoreload import StatReloader, autoreload_started

from mcp_tools.checks.declarations import check_skills
from mcp_tools.declarations import skills
from mcp_tools.models import AccessToken, ToolSetting
from mcp_tools.protocol.revisions import REVISIONS
from mcp_tools.testing import MCPClient, MCPError
from tests.support.docs import blocks_of

HEAD = "name: triage\ndescription: Sort the café's tickets.\n"
URI = "skill://triage/SKILL.md"


def skill(head=HEAD):
    return f"---\n{head}---\n\nOldest first.\n"


@pytest.fixture
def write(tmp_path, monkeypatch, db):
    """Put files in an app's skills folder."""

    def write(files, app="desk"):
        monkeypatch.setattr(apps.get_app_config(app), "path", str(tmp_path / app))
        for name, content in files.items():
            (path := tmp_path / app / "skills" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        skills.discover.cache_clear()
        return tmp_path / app / "skills"

    yield write
    skills.discover.cache_clear()


@pytest.fixture
def agent(clerk):
    return MCPClient(clerk)


def manage(*words):
    call_command("mcp", *words, stdout=(printed := io.StringIO()))
    return printed.getvalue()


def listed(client):
    return client.request("skills/list")["skills"]


def reaches(client):
    """Whether it can get at the skill. Every way of doing so must agree."""
    resources = client.request("resources/list")["resources"]
    verdicts = {bool(listed(client)), any(each["uri"] == URI for each in resources)}
    for method, uri in [
        ("skills/get", URI),
        ("resources/read", URI),
        ("resources/directory/read", "skill://triage"),
    ]:
        try:
            verdicts.add(bool(client.request(method, {"uri": uri})))
        except MCPError as error:
            assert error.code == -32602
            verdicts.add(False)
    (verdict,) = verdicts
    return verdict


@pytest.mark.parametrize("revision", REVISIONS)
def test_each_file_is_served_as_its_digest_says(write, clerk, revision):
    files = {
        "SKILL.md": skill().encode(),
        "forms/año #1 {new}.csv": b"\xef\xbb\xbfa;b\r\n",
        "forms/empty.txt": b"",
        "forms/old/latin.txt": "é".encode("latin-1"),
        "logo.png": b"\x89PNG\0",
    }
    write({f"triage/{path}": content for path, content in files.items()})
    client = MCPClient(clerk, revision)
    (entry,) = listed(client)
    assert entry["frontmatter"] == {"name": "triage", "description": "Sort the café's tickets."}
    assert client.request("skills/get", {"uri": URI})["skill"] == entry
    for file, content in zip(entry["resources"], files.values(), strict=True):
        (read,) = client.request("resources/read", {"uri": file["uri"]})["contents"]
        assert (
            read["text"].encode() if "text" in read else base64.b64decode(read["blob"])
        ) == content
        assert file["digest"] == f"sha256:{hashlib.sha256(content).hexdigest()}"
        assert file["size"] == len(content)


def test_the_extension_is_declared_only_by_a_server_that_has_a_skill(write, agent):
    def extensions():
        return agent.request("server/discover")["capabilities"]["extensions"]

    assert skills.EXTENSION not in extensions()
    write({"triage/SKILL.md": skill()})
    assert extensions()[skills.EXTENSION] == {"directoryRead": True}
    with pytest.raises(MCPError, match="Unknown tool"):
        agent.call_tool("skills/triage")


def test_a_directory_gives_its_own_children(write, agent):
    write({"triage/SKILL.md": skill(), "triage/a b/c/d.md": "", "triage/a b/e.md": ""})
    found = agent.request("resources/directory/read", {"uri": "skill://triage/a%20b"})
    assert [(each["uri"], each["mimeType"]) for each in found["resources"]] == [
        ("skill://triage/a%20b/c", "inode/directory"),
        ("skill://triage/a%20b/e.md", "text/markdown"),
    ]
    for uri in (URI, "skill://triage/a"):
        with pytest.raises(MCPError, match="Unknown directory"):
            agent.request("resources/directory/read", {"uri": uri})


def test_stray_files_and_other_packages_are_passed_over(write, agent):
    stray = [".env", ".git/config", "SKILL.md~", "#SKILL.md#", "Thumbs.db", "__pycache__/a.pyc"]
    write({"triage/SKILL.md": skill(), **{f"triage/{name}": "x" for name in stray}})
    write({"__init__.py": "", "models/people.py": "", ".draft/SKILL.md": skill()})
    (entry,) = listed(agent)
    assert [file["uri"] for file in entry["resources"]] == [URI]
    assert check_skills() == []
    for path in (".env", "../__init__.py"):
        with pytest.raises(MCPError, match="not found"):
            agent.read_resource(f"skill://triage/{path}")


@pytest.mark.parametrize(
    "saved",
    ["\ufeff" + skill(), skill().replace("\n", "\r\n"), "\n" + skill().replace("---", "--- ")],
)
def test_it_is_the_same_however_an_editor_saved_it(write, agent, saved):
    write({"triage/SKILL.md": saved})
    assert agent.read_resource(URI).contents[0].text == skill()


def test_the_front_matter_is_passed_on_whole(write, agent):
    extra = 'hidden: True\nsize: 1e3\nmetadata:\n  since: "2026-01-01"\n  tags: [a, 2]\n  note:\n'
    write({"triage/SKILL.md": skill(HEAD + extra + 'icon: "\\ud83c\\udf75"\n')})
    front = listed(agent)[0]["frontmatter"]
    assert front["hidden"] is True and front["size"] == 1000 and front["icon"] == "🍵"
    assert front["metadata"] == {"since": "2026-01-01", "tags": ["a", 2], "note": None}


@pytest.mark.parametrize(
    "path, content, fix",
    [
        ("triage/skill.md", skill(), "Rename the file to SKILL.md"),
        ("triage/SKILL.md.txt", skill(), "Rename the file to SKILL.md"),
        ("SKILL.md", skill(), "Move it"),
        ("desk/triage/SKILL.md", skill(), "Move it"),
        ("My_Skill/SKILL.md", skill(), "lower-case letters"),
        ("sorting/SKILL.md", skill(), 'name: "sorting"'),
        (None, skill().encode("utf-16"), "UTF-8"),
        (None, "# Triage", "two lines of ---"),
        (None, skill("name: triage\n"), "Give it a description"),
        (None, skill(f"name: triage\ndescription: {'x' * 1025}\n"), "Shorten"),
        (None, skill("name: triage\ndescription: Use when: late\n"), "Line 3 is not valid YAML"),
        (None, skill(HEAD + "updated: 2026-01-01\n"), "Line 4: put 2026-01-01 in quotes"),
        (None, skill(HEAD + "loop: &a [*a]\n"), "Remove the alias"),
        (None, skill(HEAD + "draft: no\n"), "put no in quotes"),
        (None, skill(HEAD + "metadata:\n  a: b\nmetadata:\n"), "'metadata' is there twice"),
        (None, skill(HEAD + "permission: desk.view_ticket\n"), "under 'metadata:'"),
        (None, skill(HEAD + "metadata:\n  permissions: desk.view_ticket\n"), "as 'permission'"),
        (None, skill(HEAD + "meta:\n  permission: desk.view_ticket\n"), "under 'metadata:'"),
        (None, skill(HEAD + "metadata:\n  permission:\n"), "one line of text"),
        (None, skill(HEAD + "metadata:\n  permission: view_ticket\n"), "its app's label"),
        (None, skill(HEAD + "metadata:\n  registry: nowhere\n"), "no registry 'nowhere'"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_faulty_skill_is_left_out_and_a_check_gives_the_fix(write, agent, path, content, fix):
    write({path or "triage/SKILL.md": content})
    (problem,) = check_skills()
    assert problem.id == "mcp_tools.W040" and fix in problem.hint
    assert listed(agent) == []


def test_a_link_out_of_the_folder_is_a_fault(write, agent):
    folder = write({"triage/SKILL.md": skill(), "private.txt": "x"})
    (folder / "triage/notes.txt").symlink_to(folder / "private.txt")
    assert "notes.txt is a link" in check_skills()[0].hint and listed(agent) == []


def test_a_skill_past_the_limits_is_a_fault(write, agent):
    write({"triage/SKILL.md": skill(), **{f"triage/{n}.md": "" for n in range(512)}})
    assert "512 files" in check_skills()[0].hint and listed(agent) == []


def test_two_apps_cannot_share_a_name_and_an_app_can_be_excluded(write, agent, configure):
    for app in ("auth", "desk"):
        write({"triage/SKILL.md": skill()}, app)
    assert "has the same name" in check_skills()[0].hint
    configure(EXCLUDE_APPS=["auth"])
    assert check_skills() == [] and reaches(agent)


def test_only_holders_of_its_permissions_reach_it(write, clerk, django_user_model):
    write({"triage/SKILL.md": skill(HEAD + "metadata:\n  permission: auth.view_group a.typo\n")})
    assert [problem.id for problem in check_skills()] == ["mcp_tools.W041"]
    needs = "metadata:\n  permission: auth.view_group, auth.add_group\n"
    write({"triage/SKILL.md": skill(HEAD + needs)})
    for codename, expected in [("view_group", False), ("add_group", True)]:
        clerk.user_permissions.add(Permission.objects.get(codename=codename))
        assert reaches(MCPClient(django_user_model.objects.get(pk=clerk.pk))) is expected


@pytest.mark.parametrize(
    "limits, expected",
    [({"read_only": True}, True), ({"tools": ["a"]}, False), ({"tools": ["skills/triage"]}, True)],
)
def test_a_limited_token_must_name_it(write, clerk, limits, expected):
    write({"triage/SKILL.md": skill()})
    assert reaches(MCPClient(auth=AccessToken.objects.issue(clerk, **limits)[0])) is expected


def test_it_is_on_one_server_alone(write, agent, mcp):
    write({"triage/SKILL.md": skill()})
    assert reaches(agent) and not reaches(mcp)
    write({"triage/SKILL.md": skill(HEAD + "metadata:\n  registry: test\n")})
    assert reaches(mcp) and not reaches(agent)


def test_the_command_switches_it(write, agent):
    write({"triage/SKILL.md": skill()})
    manage("disable", "skills/triage")
    assert not reaches(agent)
    assert re.search(r"Skills:\nskills/triage +off", manage("list"))
    assert manage("enable", "skills/*") == "skills/triage is on.\n" and reaches(agent)
    assert URI in manage("show", "skills/triage")
    for action in ("require_approval", "call"):
        with pytest.raises(CommandError, match="is a skill"):
            manage(action, "skills/triage")


def test_staff_read_it_and_switch_it_off_in_the_admin(write, agent, boss, client):
    write({"triage/SKILL.md": skill() + "<script>"})
    client.force_login(boss)
    tools = reverse("admin:mcp_tools_toolsetting_changelist")
    assert "Sort the café" in client.get(tools, {"q": "triage"}).text
    row = ToolSetting.objects.get(name="skills/triage")
    page = client.get(f"{tools}{row.pk}/change/")
    assert "Oldest first.\n&lt;script&gt;" in page.text and 'name="approval"' not in page.text
    assert client.get(f"{tools}{row.pk}/try/").status_code == 404
    action = {"action": "require_approval", "_selected_action": row.pk}
    assert "only be switched on or off" in client.post(tools, action, follow=True).text
    shown = page.context["adminform"].form["shown"].value()
    client.post(f"{tools}{row.pk}/change/", {"enabled": "false", "shown": shown})
    assert not reaches(agent)


def test_runserver_watches_its_files(write):
    folder = write({"triage/SKILL.md": skill(), "triage/a/b.sql": ""})
    autoreload_started.send(reloader := StatReloader())
    assert folder / "triage/a/b.sql" in set(reloader.watched_files())


def test_the_manuals_example(write, boss):
    (text,) = blocks_of("docs/skills.md", "markdown")
    write({"restock/SKILL.md": text})
    assert listed(MCPClient(boss))[0]["frontmatter"]["name"] == "restock"
