"""An argument is applied or refused, and never quietly made into another value."""

import enum
import json
import math
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from ipaddress import IPv4Address
from typing import Annotated, Any, Literal, NamedTuple, TypedDict
from uuid import UUID

import pytest
from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    Json,
    create_model,
)
from rest_framework import serializers

from mcp_tools.protocol.numbers import LongNumber, decode
from tests.site.desk.models import Tag
from tests.support.http import text_of

EXACT = "12345678901234567.89"


class Plain(enum.Enum):
    X = "x"
    Y = "y"


class Pair(NamedTuple):
    a: int


@dataclass
class Counted:
    total: int = field(init=False, default=0)
    name: str = ""


def compact_date(value):
    return datetime.strptime(value, "%Y%m%d").date() if len(str(value)) == 8 else value


CompactDate = Annotated[date, BeforeValidator(compact_date)]


def in_path(kind):
    path = Field(validation_alias=AliasPath("outer", "items", -1))
    holder = create_model("Holder", inner=(kind, path))
    return holder, lambda v: {"outer": {"items": [v]}}, lambda got: got.inner


def in_model(kind):
    return create_model("Holder", inner=kind), lambda v: {"inner": v}, lambda got: got.inner


def in_dataclass(kind):
    holder = dataclass(type("Holder", (), {"__annotations__": {"inner": kind}}))
    return holder, lambda v: {"inner": v}, lambda got: got.inner


def in_union(kind):
    holder, wrap, unwrap = in_model(kind)
    return create_model("Other", other=str) | holder | None, wrap, unwrap


# Each gives a type that holds `kind`, and the ways into it and out of it.
PLACES = {
    "bare": lambda kind: (kind, lambda v: v, lambda got: got),
    "list": lambda kind: (list[kind], lambda v: [v], lambda got: got[0]),
    "tuple": lambda kind: (tuple[str, kind], lambda v: ["a", v], lambda got: got[1]),
    "dict": lambda kind: (dict[str, kind], lambda v: {"a": v}, lambda got: got["a"]),
    "keyed": lambda kind: (
        dict[Annotated[str, Field(pattern="^a")], kind],
        lambda v: {"a": v},
        lambda got: got["a"],
    ),
    "typed dict": lambda kind: (
        TypedDict("Holder", {"inner": kind}),
        lambda v: {"inner": v},
        lambda got: got["inner"],
    ),
    "model": in_model,
    "dataclass": in_dataclass,
    "union": in_union,
    "alias path": in_path,
}
TAKEN = [
    (str, 90210, "90210"),
    (str | None, "null", "null"),
    (Literal["1", "2"], 2, "2"),
    (int | str, 5, 5),
    (int | bool, True, True),
    (float | str, "NaN", "NaN"),
    (int | None, "null", None),
    (Decimal | None, "null", None),
    (UUID | None, "null", None),
    (Plain | None, "null", None),
    (list[int] | None, "null", None),
    (timedelta, 90, timedelta(seconds=90)),
    (timedelta, "P2W", timedelta(weeks=2)),
    (timedelta, " pt1h30m ", timedelta(minutes=90)),
    (timedelta, "P1Y35D", timedelta(days=400)),  # As pydantic writes it in a result.
    (timedelta, "1:30:00", timedelta(minutes=90)),
    (timedelta, "2d", timedelta(days=2)),
    (timedelta, "-1 23:00:00", timedelta(hours=-1)),
    (timedelta, "-1 day, 23:00:00", timedelta(hours=-1)),
    (timedelta | str, "1:30", "1:30"),
    (Literal[Plain.X, "z"], "x", Plain.X),
    (dict[Literal[Plain.X], int], {"x": 1}, {Plain.X: 1}),
    (list[Decimal], f"[{EXACT}]", [Decimal(EXACT)]),
    (int, "9007199254740993.0", 9007199254740993),
    (Annotated[float, Field(allow_inf_nan=True)], "-inf", -math.inf),
    (CompactDate, "20240201", date(2024, 2, 1)),
    (Annotated[int, BeforeValidator(round)], 1.9, 2),
    (Json[dict[str, Decimal]], f'{{"a": {EXACT}}}', {"a": Decimal(EXACT)}),
    (bytes, "aGk=", b"aGk="),
    (Pair, {"a": "1"}, Pair(1)),
]
REFUSED = [
    (int, True, "not true or false"),
    (float | None, False, "not true or false"),
    (Literal[1, 2], True, "not true or false"),
    (timedelta, True, "not true or false"),
    *((timedelta, each, "PT1H30M") for each in ("1:30", "01:30", "90", "P1M", "P", "2 01:30")),
    (float, 10**400, "finite number"),
    (float, "NaN", "finite number"),
    (float, " -inf", "finite number"),
    (float | None, "1e999", "finite number"),
    (Decimal, "NaN", "finite number"),
    (str, 1.5, "valid string"),
    (str, True, "valid string"),
    (int, "1.0000000000000000001", "valid integer"),
    (date, "03/01/2026", "Use YYYY-MM-DD."),
    (date, 20260301, "YYYY-MM-DD"),
    (datetime, "tomorrow", "Use YYYY-MM-DDTHH:MM:SS"),
    (time, "9pm", "Use HH:MM:SS"),
    (CompactDate, "86400", "A number is ambiguous"),
    (CompactDate, 0, "A number is ambiguous"),
    (IPv4Address, True, "not true or false"),
    (Pair, {"a": True}, "not true or false"),
    (Counted, {"total": 1}, "Unknown argument"),
    (Json[list[int]], "[true]", "not true or false"),
    (dict[float, int], {"NaN": 1}, "finite number"),
    (dict[datetime, int], {"5": 1}, "A number is ambiguous"),
    (dict[int, int], {"1": 1, "01": 2}, "another name for 1"),
]


@pytest.mark.parametrize("place", PLACES)
def test_the_same_rules_hold_at_any_depth(receive, place):
    for kind, sent, expected in TAKEN:
        annotation, wrap, unwrap = PLACES[place](kind)
        assert repr(unwrap(receive(annotation, wrap(sent)))) == repr(expected), kind
    for kind, sent, message in REFUSED:
        annotation, wrap, _ = PLACES[place](kind)
        assert message in receive(annotation, wrap(sent)), kind


def test_null_as_text_gives_the_default_where_null_does(receive):
    assert receive(int, "null", 5) == 5
    assert receive(str, "null", "x") == "null"
    assert "valid integer" in receive(int, "null")


class Money(serializers.Serializer):
    amount = serializers.DecimalField(30, 2, coerce_to_string=False)


@pytest.mark.parametrize("as_text", [False, True])
def test_a_decimal_keeps_every_digit_from_the_body(declare, http, as_text):
    @declare
    def pay(
        amount: Decimal, nested: dict[str, list[Decimal]], data: Money, rough: float, loose: Any
    ):
        return repr([amount, nested["a"][0], data.validated_data["amount"], rough, loose])

    number = 123456.789
    arguments = dict.fromkeys(["amount", "rough", "loose"], number)
    arguments |= {"nested": {"a": [number]}, "data": {"amount": number}}
    params = {"name": "pay", "arguments": json.dumps(arguments) if as_text else arguments}
    body = json.dumps(http.envelope("tools/call", params)).replace(str(number), EXACT)
    reply = http.post(body.encode(), {"Mcp-Method": "tools/call", "Mcp-Name": "pay"}).final[
        "result"
    ]
    assert text_of(reply) == repr([Decimal(EXACT)] * 3 + [float(EXACT)] * 2)


@pytest.mark.parametrize("text", [EXACT, "0.1000000000000000001", "9007199254740993e0", "1E-400"])
def test_only_a_number_that_a_float_would_change_is_marked(text):
    long, *others = decode(f"[{text}, 0.1, 0.30000000000000004, 12345678901234567890]".encode())
    assert isinstance(long, LongNumber) and (long, long.text) == (float(text), text)
    assert list(map(type, others)) == [float, float, int]


class Paging(BaseModel):
    model_config = ConfigDict(populate_by_name=True)
    size: int = Field(validation_alias=AliasChoices("pageSize", "limit", AliasPath("page", "size")))


class Located(BaseModel):
    city: str = Field(validation_alias=AliasPath("address", "city"))


@pytest.mark.parametrize(
    "sent", [{"pageSize": 2}, {"limit": "2"}, {"size": 2}, {"page": {"size": 2}}]
)
def test_every_declared_alias_is_taken(receive, sent):
    assert receive(list[Paging | Located], [sent]) == [Paging(size=2)]


def test_aliases_follow_the_rules_of_their_field(receive):
    assert "not true or false" in receive(Paging, {"limit": True})
    assert "another name for limit" in receive(Paging, {"limit": 1, "size": 2})
    assert receive(Located, {"city": "Faro"}).city == "Faro"  # As it is published.


def test_an_alias_does_not_fill_the_field_of_the_same_name(receive):
    class Imported(BaseModel):
        id: int = Field(0, alias="pk")
        external: int = Field(alias="id")

    assert dict(receive(Imported, {"id": 7})) == {"id": 0, "external": 7}


def test_nothing_on_an_alias_path_is_dropped(receive):
    assert "another name for limit" in receive(Paging, {"limit": 1, "page": {"size": 2}})
    assert "value.page.z': Unknown argument" in receive(Paging, {"page": {"size": 2, "z": 2}})
    assert "value.page: Input should be an object" in receive(Paging, {"limit": 1, "page": 2})


def test_a_moment_as_a_key_gets_the_time_zone(receive):
    received = receive(dict[datetime, int], {"2026-07-01T09:00": 1})
    assert received == {datetime(2026, 7, 1, 8, tzinfo=UTC): 1}


def test_a_models_config_may_allow_infinities(receive):
    limit = create_model("Limit", top=float, __config__=ConfigDict(allow_inf_nan=True))
    assert receive(limit, {"top": "inf"}).top == math.inf


def test_a_refusal_does_not_spell_out_validators(receive):
    assert receive(list[CompactDate] | CompactDate, "x").splitlines()[1:] == [
        "- value.list: Input should be a valid array",
        "- value.date: Input should be a valid date or datetime, input is too short. "
        "Use YYYY-MM-DD.",
    ]


class Links(serializers.Serializer):
    tag = serializers.PrimaryKeyRelatedField(queryset=Tag.objects.all(), required=False)
    tags = serializers.PrimaryKeyRelatedField(queryset=Tag.objects.all(), many=True, required=False)
    key = serializers.UUIDField(required=False)
    at = serializers.TimeField(required=False)


def test_a_serializer_is_not_given_what_it_would_quietly_change(receive):
    tag = Tag.objects.create(name="a")
    assert receive(Links, {"tag": float(tag.pk)}).validated_data == {"tag": tag}
    assert "an id or a name" in receive(Links, {"tag": tag.pk + 0.9})
    assert "an id or a name" in receive(Links, {"tags": [tag.pk + 0.9]})
    assert "valid array" in receive(Links, {"tags": {str(tag.pk): 2}})
    assert "not true or false" in receive(Links, {"key": True})
    assert receive(Links, {"at": "10:00"}).validated_data == {"at": time(10)}
    for text in ("10:00:00+05:00", "10:00Z"):
        assert "cannot have a UTC offset" in receive(Links, {"at": text})


class Meeting(BaseModel):
    kind: Literal["call", "visit"]
    when: datetime
    note: int = 1


class Reminder(BaseModel):
    kind: Literal["nudge", "alarm"]
    when: str
    note: str = "none"


def test_a_value_is_tidied_by_the_member_that_receives_it(receive):
    sent = {"when": "2026-07-01T09:00", "note": ""}
    reminder = receive(Meeting | Reminder, {"kind": "alarm", **sent})
    assert (reminder.when, reminder.note) == ("2026-07-01T09:00", "")
    meeting = receive(Reminder | Meeting, {"kind": "visit", **sent})
    assert (meeting.when.isoformat(), meeting.note) == ("2026-07-01T09:00:00+01:00", 1)


def test_a_bad_field_is_not_dropped_by_falling_back_on_a_smaller_member(receive):
    short = create_model("Short", name=str)
    long = create_model("Long", name=str, age=(int, Field(ge=0)))
    assert "value.age: Input should be greater" in receive(short | long, {"name": "a", "age": -1})


def test_no_key_is_dropped_where_members_fit_equally_well(receive):
    either = create_model("All", all=int) | create_model("Any", any=int)
    assert "Unknown argument" in receive(either, {"all": 1, "any": 2})
    small, large = (create_model(n, size=(int, Field(le=top))) for n, top in [("S", 1), ("L", 9)])
    union = small | large | create_model("Empty", note=(str, ""))
    assert receive(union, {"size": 5}) == large(size=5)
    assert receive(union, {"size": 10}).splitlines()[1:] == [
        "- value.S.size: Input should be less than or equal to 1",
        "- value.L.size: Input should be less than or equal to 9",
    ]


class Left(BaseModel):
    side: Literal[Plain.X] = Plain.X


class Right(BaseModel):
    side: Literal[Plain.Y] = Plain.Y


def test_a_union_may_be_tagged_by_enum_members(receive, mcp):
    assert receive(Annotated[Left | Right, Field(discriminator="side")], {"side": "y"}) == Right()
    members = mcp.list_tools()[0].input_schema["properties"]["value"]["oneOf"]
    assert [member["required"] for member in members] == [["side"], ["side"]]


def test_prompts_and_resources_follow_the_same_rules(registry, mcp):
    @registry.prompt
    def brief(code: str, limit: int | None = 3):
        return repr([code, limit])

    @registry.resource("r://{side}")
    def side(side: Literal[Plain.X]):
        return side

    assert mcp.get_prompt("brief", code=7, limit="null").messages[0].content.text == "['7', None]"
    assert mcp.read_resource("r://x").contents[0].text == "x"
