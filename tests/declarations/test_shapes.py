"""A shape's validators, config and descriptions are honoured, and its values left alone."""

import enum
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated

import pytest
from jsonschema import validate
from pydantic import BaseModel, ConfigDict, Field, Secret, create_model, model_validator

from tests.site.desk.models import Tag, Ticket
from tests.support.http import text_of

EXACT = Decimal("12345678901234567.89")


class Blob(BaseModel):
    data: bytes


def test_text_bytes_make_a_round_trip(declared, mcp):
    def echo(blob: Blob) -> Blob:
        return blob

    declared(echo)
    result = mcp.call_tool("it", data="héllo")
    assert result.structured_content == {"data": "héllo"} and len(result.content) == 1


@pytest.mark.parametrize("annotation", [list[Blob], ...])
def test_a_result_says_which_bytes_are_in_base64(returning, annotation):
    _, result = returning(annotation, [Blob(data=b"a"), Blob(data=b"\xff")])
    assert [block["text"] for block in result["content"]] == [
        '[{"data":"a"},{"data":"_w=="}]',
        "Binary, in URL-safe base64: 1.data",
    ]


def test_a_model_chooses_its_own_form_of_bytes(returning):
    config = ConfigDict(ser_json_bytes="hex")
    shape = create_model("Hex", data=bytes, more=list, __config__=config)
    schema, result = returning(shape, {"data": b"\xff", "more": [b"hi"]})
    assert result["structuredContent"] == {"data": "ff", "more": ["6869"]}
    assert schema["properties"]["data"]["description"] == "In hexadecimal."


class Invoice(BaseModel):
    id: int

    @model_validator(mode="after")
    def add(self):
        self.id += 19
        return self


def test_a_models_validators_run_once(returning):
    for value in (Invoice(id=100), {"id": 100}, Tag(id=100)):
        assert text_of(returning(Invoice, value)[1]) == '{"id":119}'
        assert text_of(returning(list[Invoice | Blob], [value])[1]) == '[{"id":119}]'


class Resolved(BaseModel, from_attributes=True):
    """It reads an object by itself, as a django-ninja schema does."""

    shout: str

    @model_validator(mode="wrap")
    @classmethod
    def resolve(cls, tag, handler):
        return handler({"shout": tag.name.upper()})


def test_a_model_that_reads_objects_gets_the_instance(returning):
    assert text_of(returning(list[Resolved], [Tag(name="a")])[1]) == '[{"shout":"A"}]'


def test_a_wrap_validator_may_leave_managers_unread(returning, clerk):
    class Tagged(BaseModel, from_attributes=True):
        tags: list[create_model("Named", name=str)]

        @model_validator(mode="wrap")
        @classmethod
        def logged(cls, value, handler):
            return handler(value)

    ticket = Ticket.objects.create(owner=clerk)
    ticket.tags.create(name="a")
    assert text_of(returning(Tagged, ticket)[1]) == '{"tags":[{"name":"a"}]}'


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@pytest.mark.parametrize(
    "kind, value, shown",
    [
        (Access, Access.READ | Access.WRITE, 3),
        (Secret[int], 5, "**********"),
        (float, Decimal(10) / 3, 10 / 3),
        (int, "7", 7),
    ],
)
def test_a_value_fits_its_schema(returning, kind, value, shown):
    schema, result = returning(create_model("Shape", value=kind), {"value": value})
    assert result["structuredContent"] == {"value": shown}
    validate(result["structuredContent"], schema)


@pytest.mark.parametrize(
    "kind, value, message",
    [
        (datetime, date(2026, 7, 1), "no time of day"),
        (datetime, 5, "A number is ambiguous"),
        (date, 0, "A number is ambiguous"),
        (int, "007", "leading zeros"),
        (float, EXACT, "would change this number"),
        (float, 2**53 + 1, "would change this number"),
    ],
)
def test_a_dict_is_not_rewritten_to_fit(returning, configure, kind, value, message):
    configure(EXPOSE_ERRORS=True)
    _, result = returning(create_model("Shape", value=list[kind]), {"value": [value]})
    assert result["isError"] and message in text_of(result)


def test_an_instances_columns_are_converted(returning):
    _, result = returning(create_model("Shape", id=float, name=int), Tag(id=EXACT, name="007"))
    assert result["structuredContent"] == {"id": float(EXACT), "name": 7}


def test_no_description_is_lost(declared):
    class Size(enum.Enum):
        """As on the label."""

        SMALL = "s"

    class Parcel(BaseModel):
        """At most 5 kg."""

        weights: dict[str, Annotated[int, "in grams"]] = Field(description="By item.")

    def send(
        parcel: Annotated[Parcel | None, "What to send."],
        size: Annotated[Size, "Which box."],
        fees: list[Annotated[int, "in cents"]],
    ):
        pass

    fields = declared(send)["inputSchema"]["properties"]
    assert {name: field["description"] for name, field in fields.items()} == {
        "parcel": "What to send. At most 5 kg.",
        "size": "Which box. As on the label.",
        "fees": "(int: in cents)",
    }
    assert fields["parcel"]["properties"]["weights"]["description"] == "By item. (int: in grams)"
