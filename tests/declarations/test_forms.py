"""The forms that ctx.ask() shows, and how their answers are read."""

import enum
import math
from typing import Any, Literal

import pytest
from pydantic import BaseModel, Field, create_model

from mcp_tools import Context
from tests.support.http import text_of


@pytest.fixture
def ask(declared, mcp, configure):
    configure(EXPOSE_ERRORS=True)

    def ask(schema, *answers, **options):
        def handler(ctx: Context):
            answer = ctx.ask("Well?", schema, **options)
            return f"{answer.action} {answer.data!r}"

        declared(handler)
        mcp.answers = list(answers)
        return text_of(mcp.call_tool("it"))

    return ask


@pytest.mark.parametrize(
    "answers, action",
    [
        ([True], "accept"),
        ([{"confirm": True}], "accept"),
        ([{"confirm": False}], "decline"),
        ([{"confirm": "false"}], "decline"),
        ([{"confirm": "perhaps"}, {"confirm": None}, False], "decline"),
    ],
)
def test_a_yes_or_no_is_one_required_boolean(ask, mcp, answers, action):
    assert ask(None, *answers) == f"{action} None" and not mcp.answers
    form = mcp.questions[0]["requestedSchema"]
    assert (form["required"], form["properties"]["confirm"]["type"]) == (["confirm"], "boolean")


def test_a_form_written_by_hand_is_sent_as_it_is(ask, mcp):
    titled = [{"const": "a", "title": "A"}]
    fields = {
        "one": {"type": "string", "oneOf": titled, "default": "a"},
        "many": {"type": "array", "items": {"anyOf": titled}},
        "named": {"type": "string", "enum": ["a"], "enumNames": ["A"]},
    }
    assert ask({"properties": fields}, {"many": ["a"]}) == "accept {'many': ['a']}"
    assert mcp.questions[0]["requestedSchema"] == {"type": "object", "properties": fields}


def test_no_form_is_empty(ask, mcp):
    assert ask({"properties": {}}, {"confirm": True}) == "accept {}"
    assert mcp.questions[0]["requestedSchema"]["required"] == ["confirm"]


def test_a_confirmation_answered_with_false_runs_nothing(declared, mcp):
    declared(lambda: "ran", confirm=True)
    mcp.answers = [{"confirm": False}]
    assert "declined" in text_of(mcp.call_tool("it"))


def test_a_default_is_the_data(ask, mcp):
    mcp.capabilities = {}
    assert ask(None, default="yes") == "accept 'yes'"


class Speed(enum.Enum):
    FAST = "fast"


class Order(BaseModel):
    count: int = Field(gt=0, lt=10)
    share: float = Field(math.inf, gt=0)
    code: str = ""
    speed: Literal[Speed.FAST] = Speed.FAST


def test_a_form_keeps_its_bounds(ask, mcp):
    ask(Order, False)
    fields = mcp.questions[0]["requestedSchema"]["properties"]
    assert (fields["count"]["minimum"], fields["count"]["maximum"]) == (1, 9)
    share = {"type": "number", "minimum": 0, "description": "Greater than 0."}
    assert fields["share"] == {**share, "title": "Share"}
    ask({"properties": {"share": {"type": "number", "exclusiveMinimum": 0}}}, False)
    assert mcp.questions[0]["requestedSchema"]["properties"]["share"] == share


def test_an_answer_is_read_as_arguments_are(ask, mcp):
    good = {"count": "2", "share": "", "code": 10115, "speed": "fast"}
    answer = ask(Order, {"count": True}, {"count": 1, "share": "Infinity"}, good)
    assert answer == f"accept {Order(count=2, code='10115')!r}"
    assert "not true or false" in mcp.questions[1]["message"]
    assert "finite number" in mcp.questions[2]["message"]


@pytest.mark.parametrize(
    "schema",
    [
        create_model("Form", inner=Order | None),
        create_model("Form", inner=list[Order]),
        create_model("Form", inner=Any),
        {"properties": {"inner": {"type": "object", "properties": {}}}},
        {"properties": {"inner": {"type": "array", "items": {"type": "object"}}}},
        {"properties": {"inner": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"type": "object"}}},
    ],
)
def test_a_nested_schema_is_never_sent(ask, mcp, schema):
    assert "cannot be asked for in a form" in ask(schema) and not mcp.questions
