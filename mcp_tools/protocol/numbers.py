"""JSON numbers that have more digits than a float can hold."""

import json
from decimal import Decimal, InvalidOperation
from typing import Any, Self

from pydantic_core import from_json

_SHAPES = bytes.maketrans(b"123456789.E", b"0000000000e")
# A float keeps any 15 digits, unless the exponent is extreme.
_LONG, _TINY = b"0" * 16, b"0e-000"


class LongNumber(float):
    """The nearest float, and the number as it was written, for a field that can hold it all."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __getnewargs__(self) -> tuple[Any]:
        return (self.text,)


def decode(text: bytes) -> Any:
    """JSON text as data, with no digit lost. Raises ValueError."""
    data = from_json(text, allow_inf_nan=False)
    shapes = text.translate(_SHAPES)
    if _LONG in shapes or _TINY in shapes:
        return json.loads(text, parse_float=_number)
    return data


def encode(data: Any) -> str:
    """The reverse of decode()."""
    if isinstance(data, dict):
        return "{" + ",".join(f"{encode(key)}:{encode(each)}" for key, each in data.items()) + "}"
    if isinstance(data, list):
        return "[" + ",".join(map(encode, data)) + "]"
    return data.text if isinstance(data, LongNumber) else json.dumps(data)


def with_digits(data: Any) -> Any:
    """The data with each long number as text, for an encoder that would round it."""
    if isinstance(data, dict):
        return {key: with_digits(value) for key, value in data.items()}
    if isinstance(data, list):
        return [with_digits(value) for value in data]
    return data.text if isinstance(data, LongNumber) else data


def _number(text: str) -> float:
    number = float(text)
    try:
        return number if Decimal(repr(number)) == Decimal(text) else LongNumber(text)
    except InvalidOperation:  # An exponent beyond even a Decimal.
        return LongNumber(text)
