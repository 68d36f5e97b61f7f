"""Input that would be costly to validate, or to refuse. Work is counted, not timed."""

import json
import tracemalloc
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, create_model
from rest_framework import serializers

from mcp_tools.openapi.schemas import with_uploads
from tests.support.http import text_of

DEPTH = 40
leaves_read = []


def counted(value):
    leaves_read.append(value)
    assert len(leaves_read) < 5_000, "The same leaf is being read over and over."
    return value


class Leaf(BaseModel):
    value: Annotated[int, AfterValidator(counted)]


class And(BaseModel):
    items: list["And | Or | Not | Leaf"]
    op: Literal["and"] = "and"
    weight: int = 1


class Or(BaseModel):
    items: list["And | Or | Not | Leaf"]
    op: Literal["or"] = "or"


class Not(BaseModel):
    items: list["And | Or | Not | Leaf"]
    op: Literal["not"] = "not"


Expression = And | Or | Not | Leaf
Wide = create_model("Wide", **{f"field{index}": int for index in range(10)})
WideSerializer = type(
    "Wide",
    (serializers.Serializer,),
    {name: serializers.IntegerField() for name in Wide.model_fields},
)


@pytest.fixture(autouse=True)
def _nothing_read_yet():
    leaves_read.clear()


def nested(leaf, **tag):
    for _ in range(DEPTH):
        leaf = {"items": [leaf], **tag}
    return leaf


def test_a_deep_union_with_tags_is_read_once(receive):
    assert receive(Expression, nested({"value": 1}, op="or")).model_dump() == nested(
        {"value": 1}, op="or"
    )
    assert leaves_read == [1]


def test_a_mistake_deep_in_a_union_is_one_problem(receive):
    _, problem = receive(Expression, nested({"value": "x"}, op="not")).splitlines()
    assert problem.startswith(f"- value{'.items.0' * DEPTH}.value: Input should be a valid integer")


@pytest.mark.parametrize("tag", [{}, {"op": "xor"}, {"weight": None}])
def test_a_deep_union_that_nothing_tells_apart_is_refused(receive, tag):
    assert "fit several of the alternatives" in receive(Expression, nested({"value": 1}, **tag))
    assert not leaves_read


def test_a_shallow_one_is_left_to_pydantic(receive):
    assert receive(Expression, {"items": [{"value": 1}]}) == And(items=[Leaf(value=1)])


@pytest.mark.parametrize("as_model", [False, True])
def test_a_deep_union_is_a_result(returning, as_model):
    data, model = nested({"value": 1}, op="not"), Leaf(value=1)
    for _ in range(DEPTH):
        model = Not(items=[model])
    assert returning(Not, model if as_model else data)[1]["structuredContent"] == data


def raw_union():
    def member(op):
        items = {"type": "array", "items": {"$ref": "#/$defs/node"}}
        return {"type": "object", "properties": {"items": items, "op": {"const": op}}}

    node = {"oneOf": [member("and"), member("or"), {"type": "integer"}]}
    return {
        "type": "object",
        "properties": {"q": {"$ref": "#/$defs/node"}},
        "$defs": {"node": node},
    }


def test_a_deep_union_in_a_raw_schema_or_an_upload(declared, mcp):
    declared(lambda **arguments: "ran", input_schema=(schema := raw_union()))
    assert text_of(mcp.call_tool("it", q=nested(1, op="or"))) == "ran"
    assert "not valid under any" in text_of(mcp.call_tool("it", q=nested("x", op="or")))
    assert with_uploads({"q": nested(1, op="or")}, schema) == {"q": nested(1, op="or")}


@pytest.mark.parametrize(
    "annotation, sent, message",
    [
        (list[Wide], [{}] * 15_000, "value.0.field0: Field required"),
        (list[WideSerializer], [{}] * 15_000, "value.0.field0: Field required"),
        (list[int | float | bool], ["x"] * 15_000, "value.0.int: Input should be"),
        (Wide, dict.fromkeys(map(str, range(15_000)), 0), "…and many more."),
    ],
    ids=["empty objects", "serializers", "wrong items", "unknown keys"],
)
def test_a_refusal_does_not_build_every_error(receive, annotation, sent, message):
    receive(annotation, [])  # Whatever is imported on first use.
    tracemalloc.start()
    try:
        assert message in receive(annotation, sent)
        assert tracemalloc.get_traced_memory()[1] < 6_000_000
    finally:
        tracemalloc.stop()


def test_json_text_counts_against_the_limit_on_values(receive, configure):
    configure(MAX_VALUES=100)
    text = json.dumps([0] * 60)
    assert receive(list[list[int]], [text]) == [[0] * 60]
    assert "over 100 values (MAX_VALUES)" in receive(list[list[int]], [text, text])
