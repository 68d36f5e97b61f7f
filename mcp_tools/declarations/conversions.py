"""Which of pydantic's conversions are refused, because they would make another value."""

import datetime
from decimal import Decimal
from functools import partial
from typing import Any

from pydantic_core import PydanticCustomError, core_schema

from mcp_tools.declarations.core_schemas import Node
from mcp_tools.declarations.scalars import is_timestamp, timestamp_problem

_TEMPORAL = ("date", "datetime", "time")
_HALF_A_CENT = Decimal("0.005")


def without_timestamps(node: Node) -> Node:
    """For an argument that a validator reads first, and may pass on as it came."""
    if node["type"] in _TEMPORAL:
        return _checked(node, partial(_refuse_timestamp, node["type"]))
    return node


def without_rewriting(node: Node) -> Node:
    """For a result, which may change its type but not its meaning."""
    check = {"datetime": _refuse_day, "float": _refuse_rounding, "int": _refuse_code}
    if node["type"] in check:
        return _checked(node, check[node["type"]])
    return without_timestamps(node)


def _checked(node: Node, check: Any) -> Node:
    inner = {key: value for key, value in node.items() if key != "ref"}
    return core_schema.no_info_before_validator_function(check, inner, ref=node.get("ref"))


def _refuse_timestamp(kind: str, value: Any) -> Any:
    if is_timestamp(value):
        raise PydanticCustomError("timestamp", timestamp_problem(kind))
    return value


def _refuse_day(value: Any) -> Any:
    if isinstance(value, datetime.date) and not isinstance(value, datetime.datetime):
        raise ValueError("a date has no time of day. Annotate the field as a date")
    return _refuse_timestamp("datetime", value)


def _refuse_rounding(value: Any) -> Any:
    """A small loss is allowed, as an average has more digits than any float."""
    is_exact = isinstance(value, int) or (isinstance(value, Decimal) and value.is_finite())
    if is_exact and abs(Decimal(float(Decimal(value))) - value) >= _HALF_A_CENT:
        raise ValueError("a float would change this number. Annotate the field as a Decimal")
    return value


def _refuse_code(value: Any) -> Any:
    if isinstance(value, str) and value.isdecimal() and value != str(int(value)):
        raise ValueError("an integer would lose its leading zeros. Annotate the field as a str")
    return value
