"""The `expect` argument of a change: the values that its row must still have.

The row is locked, then read as the caller is shown it, and only then changed. So no edit can come
in between, and the comparison tells nothing that a result would not.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, time
from decimal import Decimal, InvalidOperation
from functools import partial
from typing import Any

from django.core.exceptions import FieldDoesNotExist
from django.db import router
from django.db.models import CharField, JSONField, TextField
from django.utils import dateparse, timezone
from pydantic_core import from_json

from mcp_tools.database.transactions import ensure_atomic, rows_to_lock
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.handlers import Bound, Contract, Target
from mcp_tools.exceptions import ToolError
from mcp_tools.protocol import JSON, numbers
from mcp_tools.schemas.arguments import BLANKS
from mcp_tools.schemas.errors import also_valid, refuse, unknown_argument
from mcp_tools.schemas.results import data_result, json_text
from mcp_tools.schemas.values import is_same_json
from mcp_tools.secrets.masking import MASK
from mcp_tools.secrets.policy import is_secret_path
from mcp_tools.secrets.results import masked
from mcp_tools.sources.relations import caller_of

EXPECT = "expect"

_SCHEMA = {
    "type": "object",
    "additionalProperties": True,
    "description": "Fields with the values that you last saw. If one differs, nothing is changed.",
}


def expecting(contract: Contract) -> Contract:
    """The contract with `expect`, unless it has an argument of that name already.

    What it binds must have `shown`, and its row as the first of its `targets`.
    """
    has_own = EXPECT in contract.input_schema.get("properties", {})
    return contract if has_own else _Expecting(contract)


def takes_expect(contract: Contract) -> bool:
    return bool(contract.input_schema.get("properties", {}).get(EXPECT) == _SCHEMA)


class _Expecting:
    def __init__(self, contract: Contract) -> None:
        self._contract, schema = contract, contract.input_schema
        self.description, self.is_recursive = contract.description, contract.is_recursive
        self.hides_arguments, self.output_schema = contract.hides_arguments, contract.output_schema
        properties = schema.get("properties", {}) | {EXPECT: _SCHEMA}
        self.input_schema = {**schema, "properties": properties}

    def bind(self, arguments: JSON, context: Context) -> Bound:
        expected = _expected(arguments.get(EXPECT))
        others = {name: value for name, value in arguments.items() if name != EXPECT}
        with also_valid(EXPECT):
            bound = self._contract.bind(others, context)
        if not expected:
            return bound

        def run() -> Any:
            row = _first(list(bound.targets()))
            with _locked(row, context):
                _compare(expected, bound.shown(), row.model)
                return bound.run()

        def targets() -> list[Target]:
            """Nobody is asked to approve what has already been overtaken."""
            found = list(bound.targets())
            _compare(expected, bound.shown(), _first(found).model)
            return found

        return bound._replace(
            run=run, arguments={**bound.arguments, EXPECT: expected}, targets=targets
        )

    def tool_result(self, value: Any) -> JSON:
        return self._contract.tool_result(value)


def _expected(value: Any) -> JSON:
    if value in BLANKS:
        return {}
    if isinstance(value, str):  # Sent as JSON text.
        with suppress(ValueError):
            value = numbers.decode(value.encode())
    if not isinstance(value, dict):
        raise refuse([f'{EXPECT}: Input should be an object, such as {{"stock": 12}}.'])
    return value


def _first(targets: list[Target]) -> Target:
    if not targets:
        raise ToolError(f"There is no such row to compare with {EXPECT}, so nothing was changed.")
    return targets[0]


@contextmanager
def _locked(row: Target, context: Context) -> Iterator[None]:
    """As its UPDATE would lock it. On SQLite the transaction has the one lock that there is."""
    in_site = caller_of(context).in_site  # Middleware may choose the database.
    alias = in_site(partial(router.db_for_write, row.model))
    with ensure_atomic(alias, lambda: context.cancelled):
        # Whole rows, or the tables that a model inherits would be left out.
        in_site(lambda: list(rows_to_lock(row.model, alias).filter(pk__in=row.keys)))
        yield


def _compare(expected: JSON, shown: JSON, model: Any) -> None:
    """Raises InvalidArguments for a field that cannot be compared, and ToolError if one differs."""
    present = from_json(masked(data_result(shown))["content"][0]["text"])
    problems = []
    for name in expected:
        if name not in present:
            problems.append(unknown_argument((EXPECT, name), present))
        elif is_secret_path(model, name) or MASK in json_text(present[name]):
            problems.append(f"{EXPECT}.{name}: This holds a secret, so it cannot be compared.")
    if problems:
        raise refuse(problems)
    differing = {
        name: present[name]
        for name, value in expected.items()
        if not _is_same(value, present[name], _field(model, name))
    }
    if differing:
        raise ToolError(
            f"Nothing was changed, as the {model._meta.verbose_name} is not as expected. "
            f"It now has: {json_text(differing)}"
        )


def _field(model: Any, name: str) -> Any:
    try:
        return model._meta.get_field(name)
    except FieldDoesNotExist:
        return None


def _is_same(expected: Any, present: Any, field: Any = None) -> bool:
    """Whether they are one value, however each is spelt: "12.50" is 12.5, except in text."""
    if isinstance(expected, str) and isinstance(present, dict | list | bool | int | float):
        with suppress(ValueError):
            decoded = numbers.decode(expected.encode())
            if not isinstance(decoded, str) and _is_same(decoded, present, field):
                return True
    if isinstance(field, JSONField):
        return is_same_json(expected, present)
    if isinstance(present, list):
        return isinstance(expected, list) and _has_same_items(expected, present, field)
    if isinstance(present, dict):
        return _is_same_object(expected, present)
    if expected is None or present is None or isinstance(expected, dict | list):
        return expected is present
    if expected == present or str(expected) == str(present):
        return True
    if isinstance(field, CharField | TextField):
        return False
    texts = [str(numbers.with_digits(each)) for each in (expected, present)]
    for read in (Decimal, _moment, dateparse.parse_time, dateparse.parse_duration):
        with suppress(InvalidOperation, OverflowError, ValueError):
            one, other = map(read, texts)
            if isinstance(other, datetime | time) and getattr(one, "microsecond", None) == 0:
                other = other.replace(microsecond=0)  # A query shows whole seconds.
            if one is not None and other is not None:
                return bool(one == other)
    return False


def _has_same_items(expected: list[Any], present: list[Any], field: Any) -> bool:
    if len(expected) != len(present):
        return False
    if not (field and field.is_relation):
        return all(map(_is_same, expected, present))
    left = list(present)  # A relation's members have no order.
    for item in expected:
        if (index := next((n for n, each in enumerate(left) if _is_same(item, each)), -1)) < 0:
            return False
        del left[index]
    return True


def _is_same_object(expected: Any, present: JSON) -> bool:
    if present.keys() == {"name", "url"}:  # A file, whose URL may be signed afresh each time.
        name = expected.get("name") if isinstance(expected, dict) else expected
        return bool(name == present["name"])
    if present.keys() == {"id", "name"} and isinstance(expected, dict):  # It may have been renamed.
        expected = expected.get("id")
    if not isinstance(expected, dict):  # A related row, which may be given by its id alone.
        return "id" in present and str(expected) == str(present["id"])
    return expected.keys() == present.keys() and all(
        _is_same(value, present[name]) for name, value in expected.items()
    )


def _moment(text: str) -> datetime | None:
    moment = dateparse.parse_datetime(text)
    return timezone.make_aware(moment) if moment and timezone.is_naive(moment) else moment
