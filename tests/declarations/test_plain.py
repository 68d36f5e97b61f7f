"""Tidying is skipped only where it would change nothing."""

import datetime
import decimal
import uuid
from typing import Annotated, Literal

from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import Field, Json

from mcp_tools.declarations.handlers import Signature
from mcp_tools.schemas.arguments import BLANKS, Tidier
from mcp_tools.schemas.plain import plain_parameters


def find(
    number: int,
    text: str,
    flag: bool = False,
    optional: Annotated[str | None, Field(description="Words.", max_length=3)] = None,
    bounded: Annotated[int, Field(ge=1)] = 1,
    choice: Literal["a", "1"] = "a",
    either: int | str = 1,
    amount: decimal.Decimal = decimal.Decimal(1),
    moment: datetime.datetime | None = None,
    key: uuid.UUID | None = None,
    packed: Json[int] = "1",
): ...


SCHEMA = Signature(find, find, None)._schema
PLAIN = plain_parameters(SCHEMA)
TEXTS = st.text() | st.sampled_from(["1", "true", "[1]", "nan", " ", "2026-01-01T10:00"])
VALUES = {int: st.integers(), bool: st.booleans(), str: TEXTS.filter(lambda t: t not in BLANKS)}


def test_only_simple_parameters_are_plain():
    assert list(PLAIN) == ["number", "text", "flag", "optional", "bounded", "choice"]


@settings(derandomize=True, database=None, deadline=None)
@given(st.fixed_dictionaries({}, optional={name: VALUES[kind] for name, kind in PLAIN.items()}))
def test_plain_arguments_come_out_of_tidying_as_they_went_in(arguments):
    tidier = Tidier(SCHEMA)
    assert repr(tidier.tidy(arguments)) == repr(arguments)
    assert (tidier.problems, tidier.size) == ([], len(arguments))
