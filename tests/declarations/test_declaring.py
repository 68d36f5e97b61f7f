"""Ordinary Python as a declaration: callables, aliases, notes, docstrings and patterns."""

import functools
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, NotRequired, TypedDict, TypeVar

import pytest
from django.utils.translation import gettext_lazy
from mcp_types import ToolAnnotations
from pydantic import BaseModel, Field
from typing_extensions import Doc, TypeAliasType

from mcp_tools import Context
from tests.site.desk.models import Note, Tag
from tests.support.http import text_of

T = TypeVar("T")


def search(shop: str, words: str, **filters: str):
    """Search a shop.

    Args:
        words: What to find.
    """
    return f"{shop}:{words}"


def logged(handler):
    @functools.wraps(handler)
    def wrapper(*args, **kwargs):
        return handler(*args, **kwargs)

    return wrapper


def updated(handler):
    return functools.update_wrapper(handler, search)


@pytest.mark.parametrize(
    "wrap", [lambda f: f, logged, updated, lambda f: functools.partial(logged(updated(f)))]
)
@pytest.mark.parametrize("args, keywords", [((), {"shop": "mine"}), (("mine",), {})])
def test_a_partial_keeps_its_frozen_argument_and_its_docstring(declared, mcp, wrap, args, keywords):
    tool = declared(wrap(functools.partial(search, *args, **keywords)))
    assert tool["description"] == "Search a shop."
    assert tool["inputSchema"]["properties"] == {
        "words": {"type": "string", "description": "What to find."}
    }
    assert text_of(mcp.call_tool("it", words="a")) == "mine:a"
    assert "'shop': Unknown argument" in text_of(mcp.call_tool("it", words="a", shop="theirs"))


def test_a_partial_may_have_a_docstring_of_its_own(declared):
    mine = functools.partial(search, shop="mine")
    mine.__doc__ = "Search my shop."
    assert declared(logged(mine))["description"] == "Search my shop."


@pytest.mark.parametrize("wrap", [logged, lambda f: functools.wraps(f)(lambda n: list(f(n)))])
def test_a_wrapped_generator_gives_a_list(declared, mcp, wrap):
    def count(n: int):
        yield from range(n)

    declared(wrap(count))
    assert text_of(mcp.call_tool("it", n=2)) == "[0,1]"


class Named(BaseModel):
    name: str


Row = TypeAliasType("Row", Named)
Rows = TypeAliasType("Rows", list[T], type_params=(T,))
Tree = TypeAliasType("Tree", "Named | list[Tree]")
City = TypeAliasType("City", Annotated[str, "The city."])
Caller = TypeAliasType("Caller", Context)


class Shelf(BaseModel):
    rows: Rows[Row]


def test_an_alias_on_a_result_shows_only_the_declared_fields(returning):
    Tag.objects.create(name="a")
    row, shown = {"name": "a", "cost": "private"}, {"name": "a"}
    for annotation, value, expected in [
        (Row, row, shown),
        (Row | None, Tag.objects.get(), shown),
        (Rows[Row], Tag.objects.all(), {"result": [shown]}),
        (Iterator[Row], iter([row]), {"result": [shown]}),
        (dict[str, Row], {"k": row}, {"k": shown}),
        (Shelf, {"rows": Tag.objects.all()}, {"rows": [shown]}),
        (Tree, [[row], row], {"result": [[shown], shown]}),
    ]:
        assert returning(annotation, value)[1]["structuredContent"] == expected, annotation
    with pytest.raises(Exception, match="no declared shape"):
        returning(Rows[TypeAliasType("Instance", Note)], [])


def test_an_alias_may_stand_for_a_sole_model_or_the_context(declared, mcp):
    def greet(row: Row, ctx: Caller):
        return f"{row.name} {ctx.user.is_active}"

    assert list(declared(greet)["inputSchema"]["properties"]) == ["name"]
    assert text_of(mcp.call_tool("it", name="a")) == "a True"


@pytest.mark.parametrize(
    "kind", [Annotated[str, "The city."], Annotated[str, Doc("The city.")], City, City | None]
)
def test_a_note_describes_its_field_wherever_that_is(declared, kind):
    class Model(BaseModel):
        city: kind

    @dataclass
    class Data:
        city: kind

    class Typed(TypedDict):
        city: NotRequired[kind]

    def go(city: kind, model: Model, data: Data, typed: Typed): ...

    schema = declared(go)["inputSchema"]
    for holder in [schema, *list(schema["properties"].values())[1:]]:
        assert holder["properties"]["city"]["description"] == "The city."


@pytest.mark.parametrize(
    "section, city, left",
    [
        ("Args:\n    - city: Its name.", "Its name.", ""),
        ("Args:\n    city - Its name.", "Its name.", ""),
        ("Args:\n    `city` (str, optional): Its name.", "Its name.", ""),
        ("Args:\n    **city** (in full): Its name.", "Its name. (in full)", ""),
        ("Args:\n    town: Its name.", None, "Args:\n    town: Its name."),
        ("Args:\n    Any of:\n    city: Its name.", "Its name.", "Args:\n    Any of:"),
        ("Args:\n    city: One.\n    city: Two.", "One.", "Args:\n    city: Two."),
        ("Args:\n    own: More.\n    ctx: Given.", None, "Args:\n    own: More.\n    ctx: Given."),
        ("Parameters\n----------\ncity : Its full name.", "Its full name.", ""),
        ("Parameters\n----------\ntown : str\n    Its name.", None, ...),
        (":param town: Its name.\n:type town: str", None, ...),
        (":param city: Its name.\n:type city: in capitals", "Its name.", ":type city: in capitals"),
    ],
)
def test_no_text_of_a_docstring_is_lost(declared, section, city, left):
    def find(city: str, own: Annotated[str, Field(description="Own.")], ctx: Context): ...

    find.__doc__ = f"Find.\n\n{section}\n"
    tool = declared(find)
    assert tool["inputSchema"]["properties"]["city"].get("description") == city
    assert tool["description"] == f"Find.\n\n{section if left is ... else left}".strip()


def test_a_sole_model_a_raw_schema_and_a_resource_lose_no_text(declared, registry, mcp):
    def add(row: Named):
        """Add.

        Args:
            row: The new row.
            name: Its name.
        """

    tool = declared(add)
    assert tool["description"] == "Add.\n\nArgs:\n    row: The new row."
    assert tool["inputSchema"]["properties"]["name"]["description"] == "Its name."
    assert "What to find." in declared(search, input_schema={"type": "object"})["description"]
    registry.resource("shop://{shop}/{words}", search)
    assert "What to find." in json.dumps(mcp.request("resources/templates/list"))


@pytest.mark.parametrize(
    "pattern, published, text",
    [
        ("^[A-Z]{3}$", "^[A-Z]{3}$", "ABC"),
        (r"\A(?P<area>[0-9]+)\-[a\-z\_]\z", r"^([0-9]+)-[a\-z_]$", "12-_"),
        (r"^\w+$", None, "José"),
        ("(?i)^abc$", None, "ABC"),
        (re.compile("^abc$", re.I), None, "ABC"),
        ("^[[:alpha:]]+$", None, "abc"),
    ],
)
def test_a_pattern_is_published_only_where_javascript_reads_it_alike(
    receive, mcp, pattern, published, text
):
    kind = Annotated[str, Field(pattern=pattern)]
    assert receive(kind, text) == text and "should match pattern" in receive(kind, "!")
    field = mcp.list_tools()[0].input_schema["properties"]["value"]
    assert field.get("pattern") == published
    assert published or getattr(pattern, "pattern", pattern) in field["description"]


def test_a_raw_schema_loses_only_what_clients_choke_on(declared):
    fields = {"a": {"pattern": r"^\w+$"}, "b": {"pattern": r"^\d\-"}, "c": {"maximum": math.inf}}
    tool = declared(lambda **arguments: 1, input_schema={"type": "object", "properties": fields})
    assert tool["inputSchema"]["properties"] == {**fields, "b": {"pattern": r"^\d-"}, "c": {}}


def test_no_infinity_reaches_the_list_of_tools(declared, mcp):
    def cap(
        ceiling: float = math.inf,
        span: tuple[float, float] = (0, math.nan),
        floor: Annotated[float, Field(ge=-math.inf, examples=[math.inf])] = 0,
    ):
        return repr(ceiling)

    json.dumps(declared(cap, meta={"cost": math.inf}), allow_nan=False)
    assert text_of(mcp.call_tool("it")) == "inf"


def test_a_default_may_be_lazy(declared):
    def greet(word: str = gettext_lazy("Hello")): ...

    assert declared(greet)["inputSchema"]["properties"]["word"]["default"] == "Hello"


def test_the_sdks_annotations_are_taken(declared, registry):
    tool = declared(search, annotations=ToolAnnotations(read_only_hint=True, title="Search"))
    assert tool["annotations"] == {"readOnlyHint": True, "title": "Search"}
    assert registry.tools["it"].read_only


@pytest.mark.parametrize(
    "name, ours", [("info", "ctx.log('info'"), ("report_progress", "ctx.progress(")]
)
def test_the_sdks_context_methods_name_ours(declared, mcp, configure, name, ours):
    def port(ctx: Context):
        getattr(ctx, name)(1)

    configure(EXPOSE_ERRORS=True)
    declared(port)
    assert f"Use {ours}" in text_of(mcp.call_tool("it"))
