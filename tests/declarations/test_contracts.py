"""What a declaration publishes."""

import functools
from functools import wraps
from typing import Annotated, Literal

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import models
from django.db.models import QuerySet
from django.utils.translation import gettext_lazy
from pydantic import BaseModel, Field
from rest_framework.permissions import BasePermission

from mcp_tools import Context, Hint
from mcp_tools.testing import MCPError
from tests.site.desk.models import Note, Ticket
from tests.support.http import MIDDLE, OLDEST, REVISIONS, SESSION, STATELESS, text_of


def listed(mcp):
    return {tool["name"]: tool for tool in mcp.request("tools/list")["tools"]}


GOOGLE = """Find things.

    Use it first.

    Args:
        query (str): Words to
            look for: any.
        limit: How many.

    Returns:
        The things.

    Mind the cost.
    """
NUMPY = """Find things.

    Use it first.

    Parameters
    ----------
    query : str
        Words to
        look for: any.
    limit
        How many.

    Returns
    -------
    The things.
    """
SPHINX = """Find things.

    Use it first.

    :param query: Words to
        look for: any.
    :type query: str
    :param int or None limit: How many.
    :returns: The things.
    """


@pytest.mark.parametrize(
    "docstring, description",
    [
        (GOOGLE, "Find things.\n\nUse it first.\n\nReturns:\n    The things.\n\nMind the cost."),
        (NUMPY, "Find things.\n\nUse it first.\n\nReturns\n-------\nThe things."),
        (SPHINX, "Find things.\n\nUse it first.\n\n:returns: The things."),
        ("Args:\n    query: Words to look for: any.\n    limit: How many.", None),
        ("Go.\nArgs:\n    query: Words to\n    look for: any.\n    limit: How many.", "Go."),
    ],
)
def test_signature_and_docstring_become_the_contract(registry, mcp, docstring, description):
    def find(query: str, limit: int = 10): ...

    find.__doc__ = docstring
    assert registry.tool(find) is find
    assert listed(mcp)["find"].get("description") == description
    assert listed(mcp)["find"]["inputSchema"] == {
        "type": "object",
        "properties": {
            "query": {"type": "string", "description": "Words to look for: any."},
            "limit": {"type": "integer", "description": "How many.", "default": 10},
        },
        "required": ["query"],
    }


class Place(BaseModel):
    title: str
    kind: Literal["inn", "pub"] | None = None


class Trip(BaseModel):
    to: Place = Field(description="Where.")
    back: Place | None = None
    extras: dict = Field(default={"title": "kept"})
    stops: list = []


def test_a_sole_model_is_the_schema_and_it_is_plain(registry, mcp):
    @registry.tool()
    def go(ctx: Context, trip: Trip):
        return f"{ctx.user.get_username()} to {trip.to.title}"

    fields = listed(mcp)["go"]["inputSchema"]["properties"]
    assert fields["to"] == {
        "type": "object",
        "description": "Where.",
        "required": ["title"],
        "properties": {
            "title": {"type": "string"},
            "kind": {"type": ["string", "null"], "enum": ["inn", "pub", None], "default": None},
        },
    }
    assert fields["back"]["type"] == ["object", "null"]
    assert (fields["extras"]["properties"], fields["extras"]["default"]) == ({}, {"title": "kept"})
    assert fields["stops"]["items"] == {}
    assert text_of(mcp.call_tool("go", to={"title": "Faro"})) == "clerk@example.com to Faro"


def test_any_legal_parameter_name_and_kind_works(registry, mcp):
    @registry.tool
    def odd(
        schema: int,
        /,
        _private: int,
        model_config: int,
        ctx: str,
        *,
        größe: Annotated[int, Field(ge=1, description="Own.")] = 4,
        from_: int = Field(5, alias="from"),
        context: Context | None = None,
        **rest: int,
    ):
        return [schema, _private, model_config, ctx, größe, from_, rest, context.revision]

    sent = {"schema": 1, "_private": 2, "model_config": 3, "ctx": "c", "from": 6, "more": "7"}
    assert text_of(mcp.call_tool("odd", sent)) == '[1,2,3,"c",4,6,{"more":7},"2026-07-28"]'


def test_django_choices_are_enums_with_their_labels(registry, mcp):
    class Size(models.TextChoices):
        SMALL = "small"
        XL = "xl", gettext_lazy("Extra large")

    @registry.tool
    def pick(size: Size, priority: Ticket.Priority | None = None):
        """Pick.

        Args:
            size: How big.
        """
        return [size.label, priority.label]

    size, priority = listed(mcp)["pick"]["inputSchema"]["properties"].values()
    assert (size["enum"], size["description"]) == (["small", "xl"], "How big. (xl = Extra large)")
    assert priority["enum"] == [1, 2, None] and "2 = Urgent" in priority["description"]
    assert text_of(mcp.call_tool("pick", size="xl", priority="2")) == '["Extra large","Urgent"]'


def test_methods_partials_objects_and_wrapped_functions_are_handlers(registry, mcp):
    def logged(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)

        return wrapper

    class Counter:
        total = 0

        def bump(self, by: "int" = 1):
            """Count."""
            self.total += by
            return self.total

        async def __call__(self, by: int):
            """Count down."""
            return self.bump(-by)

    @logged
    async def double(by: int):
        """Double."""
        return counter.bump(by * 2)

    counter = Counter()
    registry.tool(counter.bump)
    registry.tool(counter.bump, name="again")
    registry.tool(functools.partial(counter.bump, by=10), name="leap")
    registry.tool(counter, name="drop")
    registry.tool(double)
    calls = [("bump", {}), ("again", {}), ("leap", {}), ("drop", {"by": 2}), ("double", {"by": 3})]
    assert [text_of(mcp.call_tool(*call)) for call in calls] == ["1", "2", "12", "10", "16"]
    tools = listed(mcp)
    assert list(tools) == ["again", "bump", "double", "drop", "leap"]
    assert tools["leap"]["inputSchema"]["properties"] == {}
    assert [tools[name]["description"] for name in ("leap", "drop")] == ["Count.", "Count down."]


@pytest.mark.parametrize(
    "revision, fields",
    [
        (OLDEST, set()),
        (MIDDLE, {"title", "_meta", "outputSchema"}),
        (SESSION, {"title", "_meta", "outputSchema", "icons"}),
        (STATELESS, {"title", "_meta", "outputSchema", "icons"}),
    ],
)
def test_each_revision_gets_only_the_fields_it_defines(registry, mcp, revision, fields):
    @registry.tool(
        title=gettext_lazy("Go"),
        annotations=Hint.READ_ONLY | ~Hint.OPEN_WORLD | {"futureHint": True},
        icons=[{"src": "https://example.com/go.png"}],
        meta={"team": "travel"},
    )
    def go() -> Place: ...

    mcp.revision = revision
    tool = listed(mcp)["go"]
    assert tool.keys() == {"name", "inputSchema", "annotations"} | fields
    hints = {"readOnlyHint": True, "openWorldHint": False, "futureHint": True}
    assert tool["annotations"] == (hints | {"title": "Go"} if revision == OLDEST else hints)


def test_a_hint_cannot_be_claimed_and_denied():
    with pytest.raises(ValueError, match="readOnlyHint"):
        Hint.READ_ONLY | ~Hint.READ_ONLY


class Tree(BaseModel):
    below: list["Tree"] = []


@pytest.mark.parametrize("revision", REVISIONS)
def test_what_a_revision_cannot_express_is_hidden_and_refused(registry, mcp, revision):
    @registry.tool
    def climb(tree: Tree):
        return len(tree.below)

    registry.tool(lambda: 1, name="newer", min_revision=SESSION)
    mcp.revision = revision
    tools = listed(mcp)
    assert ("climb" in tools, "newer" in tools) == (revision == STATELESS, revision >= SESSION)
    if revision == STATELESS:
        schema = tools["climb"]["inputSchema"]
        assert schema["properties"]["below"]["items"] == {"$ref": "#/$defs/Tree"}
        assert text_of(mcp.call_tool("climb", below=[{}, {"below": "[{}]"}])) == "2"
    else:
        with pytest.raises(MCPError, match="Unknown tool"):
            mcp.call_tool("climb")


def test_a_raw_schema_is_published_as_is_and_enforced(registry, mcp):
    schema = {"type": "object", "title": "Raw", "properties": {"n": {"multipleOf": 5}}}

    @registry.tool(input_schema=schema)
    def raw(n: int = 0):
        return n

    assert listed(mcp)["raw"]["inputSchema"] == schema
    assert text_of(mcp.call_tool("raw", n="10")) == "10"
    assert "n: 3 is not a multiple of 5" in text_of(mcp.call_tool("raw", n="3"))
    assert "'m': Unknown argument" in text_of(mcp.call_tool("raw", m=5))


def test_portable_schemas_are_looser_and_validation_is_not(registry, mcp, configure):
    configure(PORTABLE_SCHEMAS=True)

    @registry.tool
    def rate(
        stars: Literal[1, 2],
        count: Annotated[int, Field(gt=0)],
        share: Annotated[float, Field(lt=1)],
        note: str | None = None,
    ) -> Place: ...

    tool = listed(mcp)["rate"]
    assert tool["inputSchema"]["properties"] == {
        "stars": {"type": "integer", "description": "One of: 1, 2."},
        "count": {"type": "integer", "minimum": 1},
        "share": {"type": "number", "maximum": 1, "description": "Less than 1."},
        "note": {"type": "string"},
    }
    assert "outputSchema" not in tool
    assert "share: " in text_of(mcp.call_tool("rate", stars=1, count=1, share=1))


def untyped(since): ...
def starred(*names: str): ...
def instance(notes: QuerySet[Note]): ...
def unresolved(when: "Missing"): ...  # noqa: F821
def fine(): ...
async def waits(): ...
def header(ratio: Annotated[float, Field(json_schema_extra={"x-mcp-header": "Ratio"})]): ...
def yields():
    yield


def leaks() -> list[Note]: ...


class IsOwner(BasePermission):
    def has_object_permission(self, request, view, row):
        return False


class IsOwnerByDecorator(BasePermission):
    has_object_permission = wraps(BasePermission.has_object_permission)(lambda *arguments: False)


@pytest.mark.parametrize(
    "handler, options, fix",
    [
        (untyped, {}, "parameter 'since' has no type annotation"),
        (starred, {}, "Take a list"),
        (instance, {}, "take a Django instance as a parameter"),
        (unresolved, {}, "'Missing' is not defined"),
        (yields, {}, "cannot yield"),
        (header, {}, "string, integer or boolean"),
        (fine, {"name": "two words"}, "no spaces"),
        (fine, {"permissions": "a.b"}, "no option 'permissions'"),
        (fine, {"permission": "view_note"}, "needs its app's label"),
        (fine, {"permission": True}, "not a codename"),
        (fine, {"permission": IsOwner}, "checks only objects"),
        (fine, {"permission": IsOwnerByDecorator}, "checks only objects"),
        (fine, {"enabled": lambda: False}, "take no function"),
        (leaks, {}, "no declared shape"),
        (fine, {"input_schema": {"type": "object", "properties": {"a": {}}}}, "or **kwargs"),
        (fine, {"min_revision": "2024"}, "min_revision must be one of"),
        (fine, {"throttle": "often"}, "10/min"),
        (fine, {"timeout": 0}, "number of seconds"),
        (fine, {"annotations": ["readOnly"]}, "Hint flags"),
        (fine, {"icons": [{}]}, "src"),
        (fine, {"input_schema": {"type": "array"}}, '"type": "object"'),
        (fine, {"input_schema": {"type": "thing"}}, "JSON Schema is invalid"),
    ],
)
def test_a_declaration_that_cannot_work_names_the_tool_and_the_fix(registry, handler, options, fix):
    with pytest.raises(ImproperlyConfigured) as error:
        registry.tool(handler, **options)
    assert str(error.value).startswith(f"{__name__}.{handler.__name__}: ")
    assert fix in str(error.value)
    assert registry.tools == {}


def test_a_duplicate_name_names_both_places(registry):
    registry.tool(fine)
    with pytest.raises(ImproperlyConfigured, match=r"test_contracts\.fine .*test_contracts\.waits"):
        registry.tool(waits, name="fine")


def test_a_description_may_be_lazy(registry, mcp):
    @registry.tool
    def count(n: Annotated[int, Field(description=gettext_lazy("How many"))]): ...

    assert listed(mcp)["count"]["inputSchema"]["properties"]["n"]["description"] == "How many"
