"""Validation against a JSON Schema that was written by hand, in bounded time and memory."""

from collections.abc import Iterator
from contextvars import ContextVar
from itertools import islice
from typing import Any

import jsonschema
from referencing import Registry

from mcp_tools.protocol import JSON
from mcp_tools.schemas.errors import MAX_COLLECTED, dotted

# Whether each value fits each member of a union, for one validation. Without it, members that
# share a recursive field would each check all that is below them.
_verdicts: ContextVar[dict[tuple[int, int], bool]] = ContextVar("verdicts")


class RawValidator:
    def __init__(self, schema: JSON) -> None:
        dialect = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        try:
            dialect.check_schema(schema)
        except jsonschema.SchemaError as error:
            raise ValueError(f"the JSON Schema is invalid: {error.message}.") from None
        extended = jsonschema.validators.extend(dialect, {"anyOf": _any_of, "oneOf": _one_of})  # type: ignore[no-untyped-call]
        # Following a reference to a root that has "$schema" would go back to the stock dialect.
        root = {key: value for key, value in schema.items() if key != "$schema"}
        self._validator = extended(root, registry=Registry())  # Which never fetches a $ref.

    def problems(self, value: Any) -> list[str]:
        token = _verdicts.set({})
        try:
            return [
                f"{dotted(tuple(error.absolute_path))}: {error.message}"
                for error in islice(self._validator.iter_errors(value), MAX_COLLECTED)
            ]
        except RecursionError:
            return ["arguments: Nested too deeply."]
        finally:
            _verdicts.reset(token)


def _any_of(validator: Any, members: list[Any], value: Any, schema: JSON) -> Iterator[Exception]:
    if not any(_fits(validator, value, member) for member in members):
        yield jsonschema.ValidationError("It is not valid under any of the given schemas.")


def _one_of(validator: Any, members: list[Any], value: Any, schema: JSON) -> Iterator[Exception]:
    if (count := sum(_fits(validator, value, member) for member in members)) != 1:
        how_many = "valid under more than one" if count else "not valid under any"
        yield jsonschema.ValidationError(f"It is {how_many} of the given schemas.")


def _fits(validator: Any, value: Any, member: Any) -> bool:
    verdicts, key = _verdicts.get(), (id(value), id(member))
    if key not in verdicts:
        verdicts[key] = next(validator.descend(value, member), None) is None
    return verdicts[key]
