"""A result fits its published schema, is not rewritten, and suits real clients."""

import base64
import enum
import json
from dataclasses import dataclass, make_dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal
from uuid import UUID

import pytest
from django.utils.translation import gettext_lazy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator as Validator
from mcp_types import CallToolResult, TextContent
from pydantic import AnyUrl, Base64Bytes, BaseModel, Field, PlainSerializer, create_model
from typing_extensions import TypeAliasType, TypedDict

from mcp_tools.protocol.schemas import subschemas
from tests.support.http import OLDEST, REVISIONS

BINARY = b"\x89PNG\xff\xfe\xfb"


class Colour(str, enum.Enum):  # noqa: UP042
    RED = "red"


class Size(enum.Enum):
    SMALL = "s"


# Each type, with a strategy for its values.
SCALARS = [
    (int, st.integers()),
    (bool, st.booleans()),
    (float, st.floats(allow_nan=False, allow_infinity=False)),
    (str, st.text(max_size=3) | st.just(gettext_lazy("Yes"))),
    (bytes, st.binary(max_size=4)),
    (Decimal, st.decimals(allow_nan=False, allow_infinity=False)),
    (date, st.dates()),
    (datetime, st.datetimes(datetime(1900, 1, 1), timezones=st.sampled_from([None, UTC]))),
    (time, st.times()),
    (timedelta, st.timedeltas()),
    (UUID, st.uuids()),
    (AnyUrl, st.just(AnyUrl("https://example.com/a|b"))),
    (Colour, st.sampled_from(Colour)),
    (Literal[Size.SMALL, 2], st.sampled_from([Size.SMALL, 2])),
    (Annotated[str, Field(pattern=r"^\w+\-?$")], st.just("José")),
    (Annotated[date, PlainSerializer(lambda day: day.toordinal())], st.dates()),
    (Any, st.sampled_from([None, BINARY, {"a": [Decimal(1)]}])),
]


def shape(style, fields):
    hints = {f"field{index}": kind for index, (kind, _) in enumerate(fields)}
    values = st.fixed_dictionaries(dict(zip(hints, (each for _, each in fields), strict=True)))
    if style == "typed dict":
        return TypedDict("Shape", hints), values
    if style == "dataclass":
        kind = make_dataclass("Shape", hints.items())
        is_flat = all(any(field is scalar for scalar in SCALARS) for field in fields)
        return kind, values.map(lambda data: kind(**data)) if is_flat else values
    return create_model("Shape", **hints), values


def shapes(inner):
    styles = st.sampled_from(["model", "dataclass", "typed dict"])
    return st.builds(shape, styles, st.lists(inner, min_size=1, max_size=3))


def containers(inner):
    return st.one_of(
        shapes(inner),
        inner.map(lambda t: (list[t[0]], st.lists(t[1], max_size=2))),
        inner.map(lambda t: (dict[str, t[0]], st.fixed_dictionaries({"key": t[1]}))),
        inner.map(lambda t: (tuple[int, t[0]], st.tuples(st.just(1), t[1]))),
        inner.map(lambda t: (t[0] | None, t[1] | st.none())),
        inner.map(lambda t: (TypeAliasType("Alias", t[0]), t[1])),
        st.tuples(inner, inner).map(lambda t: (t[0][0] | t[1][0], t[0][1] | t[1][1])),
    )


@settings(
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(shapes(st.recursive(st.sampled_from(SCALARS), containers, max_leaves=4)), st.data())
def test_any_result_fits_its_published_schema(returning, generated, data):
    annotation, values = generated
    schema, result = returning(annotation, data.draw(values))
    assert not result.get("isError"), result
    Validator.check_schema(schema)
    Validator(schema, format_checker=Validator.FORMAT_CHECKER).validate(result["structuredContent"])
    assert json.loads(result["content"][0]["text"]) == result["structuredContent"]
    for node in subschemas(schema):
        assert "pattern" not in node and node.get("format") in (None, "date", "date-time", "uuid")


@pytest.mark.parametrize(
    "kind, value, shown",
    [
        (datetime | date, date(2026, 7, 1), "2026-07-01"),
        (date | datetime, datetime(2026, 7, 1, 9), "2026-07-01T09:00:00+01:00"),
        (datetime | str, "2026-07-01 09:00", "2026-07-01 09:00"),
        (bytes, memoryview(BINARY), base64.urlsafe_b64encode(BINARY).decode()),
        (dict, {"a": [BINARY]}, {"a": [base64.urlsafe_b64encode(BINARY).decode()]}),
        (dict, {1: 2, date(2026, 7, 1): 3}, {"1": 2, "2026-07-01": 3}),
        (Base64Bytes, b"YQ==", "YQ=="),
    ],
)
def test_a_field_is_not_rewritten(returning, kind, value, shown):
    _, result = returning(create_model("Shape", value=kind), {"value": value})
    assert result["structuredContent"] == {"value": shown}


class Defaults(BaseModel):
    label: str = gettext_lazy("Yes")
    labels: list[str] = [gettext_lazy("No")]
    made: str = Field(default_factory=lambda: gettext_lazy("Yes"))
    unset: str = None
    count: int = Field(0, gt=0)
    data: bytes = BINARY


@dataclass
class LazyData:
    label: str = gettext_lazy("Yes")


def test_defaults_are_not_validated_and_still_fit(returning):
    expected = {"label": "Yes", "labels": ["No"], "made": "Yes", "unset": None, "count": 0}
    expected["data"] = base64.urlsafe_b64encode(BINARY).decode()
    for annotation, value in [(Defaults, Defaults()), (Defaults, {}), (..., Defaults())]:
        schema, result = returning(annotation, value)
        assert result["structuredContent"] == expected
        Validator(schema or {}).validate(expected)
    assert returning(LazyData, {})[1]["structuredContent"] == {"label": "Yes"}


def test_a_none_that_a_dataclass_does_not_declare_is_an_error(returning, caplog):
    row = make_dataclass("Row", [("name", str), ("note", str | None)])
    assert returning(row, row("a", None))[1]["structuredContent"] == {"name": "a", "note": None}
    assert not caplog.text
    assert returning(row, row(None, None))[1]["isError"]
    assert "Row.name is None" in caplog.text


@pytest.mark.parametrize("member", [Colour.RED, Size.SMALL])
def test_a_text_enum_is_its_value(returning, member):
    assert returning(type(member), member)[1]["content"][0]["text"] == member.value


@pytest.mark.parametrize("revision", REVISIONS)
def test_json_text_that_is_no_object_is_also_structured(returning, mcp, revision):
    mcp.revision = revision
    for value, text, wrapped in [
        ([1], "[1]", [1]),
        (1.5, "1.5", 1.5),
        (None, "null", None),
        (Decimal("9.50"), '"9.50"', "9.50"),
        ("10115", "10115", "10115"),
        (" true\n", " true\n", " true\n"),
        ([TextContent(text="[]")], "[]", "[]"),
        (CallToolResult(content=[TextContent(text="7")]), "7", "7"),
        ("10115 Berlin", "10115 Berlin", ...),
        ('{"a": 1}', '{"a": 1}', ...),
    ]:
        _, result = returning(..., value)
        assert result["content"] == [{"type": "text", "text": text}]
        expected = None if wrapped is ... or revision == OLDEST else {"result": wrapped}
        assert result.get("structuredContent") == expected
