"""What becomes of a tool's return value."""

import json
import uuid
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import NotRequired, TypedDict

import jsonschema
import pytest
from django.core.paginator import Paginator
from django.utils.functional import Promise
from django.utils.translation import gettext_lazy
from mcp_types import CallToolResult, ResourceLink, TextContent
from pydantic import AliasPath, BaseModel, Field, RootModel, computed_field, field_validator

from tests.site.desk.models import Note, Project, Tag, Ticket
from tests.support.http import OLDEST, text_of


@pytest.fixture(params=["sync", "async"])
def give(request, registry, mcp):
    def give(value, annotation=...):
        def sync():
            return value

        async def later():
            return value

        handler = sync if request.param == "sync" else later
        handler.__annotations__ = {} if annotation is ... else {"return": annotation}
        registry.tools.clear()
        registry.tool(handler, name="give")
        result, (tool,) = mcp.call_tool("give"), mcp.list_tools()
        if tool.output_schema and not result.is_error:
            jsonschema.validate(result.structured_content, tool.output_schema)
            assert json.loads(text_of(result)) == result.structured_content
        return result

    return give


@pytest.mark.parametrize(
    "value, text",
    [
        ("Café", "Café"),
        (gettext_lazy("Café"), "Café"),
        pytest.param("Half \ud83d", "Half \ufffd", id="surrogate"),
        (3, "3"),
        (True, "true"),
        (None, "null"),
        ([], "[]"),
        ({"é": Decimal("9.50"), "on": date(2026, 1, 2)}, '{"é":"9.50","on":"2026-01-02"}'),
        ([uuid.UUID(int=0), gettext_lazy("x")], '["00000000-0000-0000-0000-000000000000","x"]'),
        ({1: 2}.values(), "[2]"),
        (float("nan"), '"NaN"'),
    ],
)
def test_a_plain_value_is_one_text_block(give, value, text):
    result = give(value)
    assert [block.text for block in result.content] == [text]
    is_wrapped = not (isinstance(value, str | Promise) or text.startswith("{"))
    assert result.structured_content == ({"result": json.loads(text)} if is_wrapped else None)


def test_a_tool_that_returns_nothing_says_it_is_done(give):
    assert text_of(give(None, None)) == "Done."


class Price(BaseModel):
    unit_price: Decimal = Field(serialization_alias="unitPrice")
    at: datetime

    @computed_field
    @property
    def free(self) -> bool:
        return not self.unit_price


def test_a_model_is_structured_and_satisfies_its_schema(give):
    price = Price(unit_price=Decimal("2E-8"), at=datetime(2026, 7, 1))
    expected = {"unitPrice": "2E-8", "at": "2026-07-01T00:00:00+01:00", "free": False}
    assert give(price, Price).structured_content == expected
    assert give(price.model_dump(by_alias=False), Price).structured_content == expected


def test_a_subclass_shows_only_the_declared_fields(give):
    class Costed(Price):
        cost: int

    value = Costed(unit_price=1, at=datetime(2026, 7, 1), cost=3)
    assert "cost" not in give(value, Price).structured_content


class TagRow(TypedDict):
    name: str
    colour: NotRequired[str]


class Named(BaseModel):
    name: str


class Detail(BaseModel):
    title: str
    owner: str = Field(validation_alias=AliasPath("owner", "email"))
    project: Named | None
    tags: list[Named]
    attachment: str | None


@dataclass
class Page:
    heading: str
    rows: list[Named]


def test_an_instance_is_read_through_the_annotation(give, clerk):
    ticket = Ticket.objects.create(title="Leak", owner=clerk)
    ticket.tags.add(tag := Tag.objects.create(name="wet"))
    assert give(Ticket.objects.get(), Detail).structured_content == {
        "title": "Leak",
        "owner": "clerk@example.com",
        "project": None,
        "tags": [{"name": "wet"}],
        "attachment": None,
    }
    assert give(tag, TagRow).structured_content == {"name": "wet"}
    assert give(tag, Named | None).structured_content == {"name": "wet"}
    assert text_of(give(Tag.objects.all(), list[TagRow])) == '[{"name":"wet"}]'
    page = Page(gettext_lazy("Tags"), Tag.objects.all())
    assert give(page, Page).structured_content == {"heading": "Tags", "rows": [{"name": "wet"}]}


def test_a_list_model_has_no_output_schema(give, mcp):
    assert text_of(give(RootModel[list[int]]([1]), RootModel[list[int]])) == "[1]"
    assert mcp.list_tools()[0].output_schema is None


def test_an_instance_with_no_declared_shape_is_never_dumped(give, configure):
    configure(EXPOSE_ERRORS=True)
    Project.objects.create(name="hush")
    for value in (Project.objects.get(), {"all": Project.objects.all()}):
        result = give(value)
        assert result.is_error and "no declared shape" in text_of(result)
        assert "hush" not in text_of(result)


class Ratio(BaseModel):
    value: float


@pytest.mark.parametrize(
    "value", [None, "text", {"other": 1}, Ratio(value="inf"), Ratio.model_construct(value="x")]
)
def test_a_result_that_would_break_its_schema_is_an_error(give, value):
    assert "reference" in text_of(give(value, Ratio))


def test_too_many_rows_or_characters_ask_for_a_narrower_request(give, configure):
    configure(MAX_ROWS=2, MAX_TEXT_LENGTH=40)
    Note.objects.bulk_create(Note(text=text) for text in "abc")
    notes = Note.objects.order_by("text")
    assert text_of(give(notes.values("text")[:2])) == '[{"text":"a"},{"text":"b"}]'
    assert "more than 2 rows. Narrow" in text_of(give({"all": notes.values("text")}))
    assert "41 characters, and the limit is 40. Narrow" in text_of(give("x" * 41))
    assert give([TextContent(text="x" * 41)]).is_error


def test_a_ready_result_is_downgraded_only_where_it_must_be(registry, mcp):
    link = ResourceLink(name="plan", uri="file:///plan", title="Plan")
    ready = CallToolResult(content=[link], structured_content={"a": None}, meta={"mine": 1})
    registry.tool(lambda: ready, name="ready")
    result = mcp.call_tool("ready")
    assert (result.content, result.structured_content) == ([link], {"a": None})
    assert result.meta["mine"] == 1
    mcp.revision = OLDEST
    assert mcp.request("tools/call", {"name": "ready"}) == {
        "content": [{"type": "text", "text": "plan <file:///plan>"}],
        "isError": False,
        "_meta": {"mine": 1},
    }


def test_rows_may_come_from_a_generator_or_a_page(give):
    Tag.objects.create(name="a")
    tags = Tag.objects.all()
    for rows in (tags.iterator(), Paginator(tags, 5).page(1)):
        assert text_of(give(rows, list[Named])) == '[{"name":"a"}]'


def test_an_instance_takes_the_fullest_shape_that_fits_it(give, clerk):
    class Bare(BaseModel):
        id: int

    class Titled(Bare):
        title: str

    rows = [Ticket(pk=1, title="T"), Note(pk=2)]
    assert text_of(give(rows, list[Bare | Titled])) == '[{"id":1,"title":"T"},{"id":2}]'


def test_a_before_validator_gets_a_field_as_django_has_it(give, clerk):
    class Tagged(BaseModel):
        tags: list[str]

        @field_validator("tags", mode="before")
        @classmethod
        def names(cls, tags):
            return [tag.name for tag in tags.all()]

    ticket = Ticket.objects.create(owner=clerk)
    ticket.tags.create(name="a")
    assert give(ticket, Tagged).structured_content == {"tags": ["a"]}


def test_a_ready_result_must_keep_the_promised_schema(give):
    assert give(CallToolResult(content=[]), Named).is_error
