from typing import Literal

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db.models import TextChoices
from pydantic import BaseModel

from mcp_tools import Context, ToolError
from mcp_tools.testing import MCPError
from tests.site.desk.models import Note
from tests.support.http import OLDEST, REVISIONS, SESSION, STATELESS


def test_resources_give_text_json_and_bytes(registry, mcp):
    class Query(BaseModel):
        path: str
        page: int = 1

    @registry.resource
    def motto():
        """Our motto."""
        return "Onwards"

    @registry.resource("files://{+path}{?page}")
    async def file(query: Query):
        return query

    registry.resource("files://logo", lambda: b"\x89PNG", name="logo", mime_type="image/png")
    (text,) = mcp.read_resource("resource://motto").contents
    assert (text.text, text.mime_type) == ("Onwards", "text/plain")
    (data,) = mcp.read_resource("files://a/b%20c?page=2").contents
    assert (data.text, data.mime_type) == ('{"path":"a/b c","page":2}', "application/json")
    assert mcp.read_resource("files://logo").contents[0].blob == "iVBORw=="
    assert [each["name"] for each in mcp.request("resources/list")["resources"]] == [
        "logo",
        "motto",
    ]
    assert mcp.request("resources/templates/list")["resourceTemplates"] == [
        {"name": "file", "uriTemplate": "files://{+path}{?page}"}
    ]


@pytest.mark.parametrize("revision, code", [(SESSION, -32002), (STATELESS, -32602)])
@pytest.mark.parametrize("uri", ["notes://0", "other://1", "notes://secret"])
def test_a_missing_or_hidden_resource_is_not_found(registry, mcp, revision, code, uri):
    @registry.resource("notes://{id}")
    def note(id: int):
        return Note.objects.get(pk=id).text

    registry.resource("notes://secret", lambda: "s", name="secret", permission="desk.view_note")
    mcp.revision = revision
    with pytest.raises(MCPError) as error:
        mcp.read_resource(uri)
    assert (error.value.code, error.value.data) == (code, {"uri": uri})


@pytest.mark.parametrize(
    "uri, fix",
    [
        ("a://{id}/{other}", "Add that parameter"),
        ("a://x{?id}", "give the parameter a default"),
        ("a://{id}{#part}", "are supported"),
        ("{id}", "starts with a scheme"),
    ],
)
def test_a_uri_must_fit_its_handler(registry, uri, fix):
    def handler(id: int): ...

    with pytest.raises(ImproperlyConfigured, match=fix):
        registry.resource(uri, handler)


def test_a_prompt_takes_text_arguments_and_gives_messages(registry, mcp):
    @registry.prompt(title="Review")
    def review(topic: str, rounds: int = 1):
        """Start a review.

        Args:
            topic: What of.
        """
        if rounds > 3:
            raise ToolError("Too many.")
        return [f"{topic} x{rounds + 1}", {"role": "assistant", "content": "Ready."}]

    (listed,) = mcp.request("prompts/list")["prompts"]
    assert listed["arguments"] == [
        {"name": "topic", "required": True, "description": "What of."},
        {"name": "rounds", "required": False},
    ]
    messages = mcp.get_prompt("review", topic="tea", rounds="2").messages
    assert [(m.role, m.content.text) for m in messages] == [
        ("user", "tea x3"),
        ("assistant", "Ready."),
    ]
    with pytest.raises(MCPError, match="topic: Field required"):
        mcp.get_prompt("review")
    with pytest.raises(MCPError, match="Too many"):
        mcp.get_prompt("review", topic="tea", rounds="4")


def test_prompts_and_resources_can_ask(registry, mcp):
    def handler(ctx: Context):
        return ctx.ask("Sure?").action

    registry.prompt(handler)
    registry.resource("a://b", handler)
    mcp.answers = [True, False]
    assert mcp.get_prompt("handler").messages[0].content.text == "accept"
    assert mcp.read_resource("a://b").contents[0].text == "decline"


def test_completion_comes_from_choices_lists_and_functions(registry, mcp):
    def notes(ctx, typed, others):
        return Note.objects.filter(text__startswith=others["mood"] + typed).values_list(
            "text", flat=True
        )

    pace = TextChoices("Pace", "slow fast")

    @registry.prompt(complete={"city": ["Porto", "Paris", "Rome"], "note": notes, "pace": pace})
    def plan(mood: Literal["calm", "wild"], city: str, note: str, free: str, pace: str): ...

    def complete(name, value):
        params = {
            "ref": {"type": "ref/prompt", "name": "plan"},
            "argument": {"name": name, "value": value},
            "context": {"arguments": {"mood": "calm"}},
        }
        return mcp.request("completion/complete", params)["completion"]

    Note.objects.bulk_create(Note(text=f"calm{n}") for n in range(101))
    assert complete("mood", "w") == {"values": ["wild"], "hasMore": False}
    assert complete("city", "p")["values"] == ["Porto", "Paris"]
    assert complete("pace", "s")["values"] == ["slow"]
    assert complete("free", "")["values"] == []
    assert complete("note", "100")["values"] == ["calm100"]
    assert (len(complete("note", "")["values"]), complete("note", "")["hasMore"]) == (100, True)
    with pytest.raises(MCPError, match="no argument 'nope'"):
        complete("nope", "")


def test_suggestions_from_an_iterator_are_not_used_up(registry, mcp):
    @registry.prompt(complete={"city": (name.title() for name in ("porto", "rome"))})
    def plan(city: str): ...

    params = {
        "ref": {"type": "ref/prompt", "name": "plan"},
        "argument": {"name": "city", "value": "p"},
    }
    for _ in range(2):
        assert mcp.request("completion/complete", params)["completion"]["values"] == ["Porto"]


@pytest.mark.parametrize("revision", REVISIONS)
def test_a_resources_meta_comes_with_its_contents(registry, mcp, revision):
    def view() -> str:
        return "<p>"

    registry.resource("ui://view", view, meta={"ui": {"prefersBorder": True}})
    mcp.revision = revision
    (contents,) = mcp.read_resource("ui://view").contents
    assert contents.meta == (None if revision == OLDEST else {"ui": {"prefersBorder": True}})
