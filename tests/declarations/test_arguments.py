"""Arguments as real clients send them."""

import json
from datetime import date, datetime, time
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field, NaiveDatetime, field_validator

from tests.site.desk.models import Note
from tests.support.http import text_of


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"]


class Letter(BaseModel):
    street: str
    signed: bool = True


class Call(BaseModel):
    phone: str


@pytest.fixture
def echo(registry, mcp):
    def echo(annotation, default, value):
        def handler(value=default):
            return {"value": value}

        handler.__annotations__ = {"value": annotation}
        registry.tool(handler)
        result = mcp.call_tool("handler", value=value)
        return text_of(result) if result.is_error else json.loads(text_of(result))["value"]

    return echo


@pytest.mark.parametrize(
    "annotation, default, sent, received",
    [
        (int, 5, None, 5),
        (int, 5, "", 5),
        (int, 5, "7", 7),
        (int, 5, 0, 0),
        (int | None, 5, None, None),
        (int | None, 5, "", 5),
        (bool, True, "false", False),
        (str, "x", "", ""),
        (str, "x", None, "x"),
        (str, "x", '{"a": 1}', '{"a": 1}'),
        (str | list[int], "x", "[1]", "[1]"),
        (list[int], [], "[1, 2]", [1, 2]),
        (list[int] | None, None, "[1]", [1]),
        (dict[str, list[int]], {}, {"a": "[1]"}, {"a": [1]}),
        (Literal["a", "b"], "a", "", "a"),
        (Literal[1, 2], 1, "2", 2),
        (Decimal, Decimal(3), "", "3"),
        (date | None, None, "", None),
        (Cat, None, '{"kind": "cat", "lives": null}', {"kind": "cat", "lives": 9}),
        (Cat | Dog, None, {"kind": "cat", "lives": ""}, {"kind": "cat", "lives": 9}),
        (datetime, None, "2026-07-01T09:00", "2026-07-01T09:00:00+01:00"),
        (datetime, None, "2026-07-01 09:00Z", "2026-07-01T09:00:00Z"),
        (list[datetime], [], ["2026-07-01"], ["2026-07-01T00:00:00+01:00"]),
        (date | datetime, None, "2026-07-01T09:00", "2026-07-01T09:00:00+01:00"),
        (time | None, None, "", None),
        (Annotated[str, Field(pattern=r"^\d+$")] | None, None, "", None),
        (Call | Letter, None, {"street": "a", "signed": None}, {"street": "a", "signed": True}),
        (NaiveDatetime, None, "2026-07-01T09:00", "2026-07-01T09:00:00"),
    ],
)
def test_loose_input_gives_the_same_as_clean_input(
    registry, mcp, annotation, default, sent, received
):
    def handler(value=default, other: int = 0):
        return {"value": value}

    handler.__annotations__["value"] = annotation
    registry.tool(handler)
    assert json.loads(text_of(mcp.call_tool("handler", value=sent))) == {"value": received}


@pytest.mark.parametrize(
    "annotation, sent, message",
    [
        (Literal["slow", "fast"], "warp", "value: Input should be 'slow' or 'fast'"),
        (Annotated[int, Field(le=9)], 10, "value: Input should be less than or equal to 9"),
        (list[int], "[1,", "value: Input should be a valid array"),
        (list[Cat], [{"kind": "cat", "life": 1}], "'value.0.life': Unknown argument"),
        (datetime, "2026-10-25T01:30", "is ambiguous or does not exist in Europe/Lisbon"),
        (datetime, "soon", "value: Input should be a valid datetime"),
        (datetime, "2026", "value: A number is ambiguous"),
        (date | None, 20261225, "value: A number is ambiguous"),
        (time, 9, "value: A number is ambiguous"),
        (Call | Letter, {"street": "a", "sined": False}, "'value.sined': Unknown argument"),
        (list[int], ["x"] * 100, "…and 70 more."),
    ],
)
def test_bad_input_says_which_field_and_why(echo, annotation, sent, message):
    assert message in echo(annotation, None, sent)


def test_a_time_with_an_offset_is_made_local_where_time_zones_are_off(echo, settings):
    settings.USE_TZ = False
    assert echo(datetime, None, "2026-07-01T09:00Z") == "2026-07-01T10:00:00"


def test_an_unknown_argument_names_the_valid_ones_unless_it_is_ignored(registry, mcp, configure):
    @registry.tool
    def count(copies: int):
        return copies

    assert text_of(mcp.call_tool("count", copis=2)) == (
        "Invalid arguments:\n- 'copis': Unknown argument. Valid ones: copies.\n"
        "- copies: Field required"
    )
    configure(IGNORED_ARGUMENTS=["sessionId", "copies"])
    assert text_of(mcp.call_tool("count", copies=2, sessionId="s")) == "2"


def test_a_models_own_configuration_is_respected(registry, mcp):
    class Open(BaseModel):
        model_config = ConfigDict(extra="allow", strict=True)
        day: date

    @registry.tool
    def take(args: Open):
        return args

    result = mcp.call_tool("take", day="2026-01-02", more=1)
    assert result.structured_content == {"day": "2026-01-02", "more": 1}


@pytest.mark.parametrize("params", [{}, {"arguments": None}, {"arguments": "{}"}])
def test_arguments_may_be_absent(registry, mcp, params):
    registry.tool(lambda: "ran", name="run")
    assert text_of(mcp.request("tools/call", {"name": "run", **params})) == "ran"


def test_an_async_tools_validator_may_query(registry, mcp):
    class Existing(BaseModel):
        id: int

        @field_validator("id")
        @classmethod
        def exists(cls, id):
            return Note.objects.get(pk=id).pk

    @registry.tool
    async def check(args: Existing):
        return "found"

    assert text_of(mcp.call_tool("check", id=Note.objects.create().pk)) == "found"
