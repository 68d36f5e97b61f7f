"""Arguments as real clients send them, brought into the shape that the schema describes.

Tidying and validation both ask closest(), so an object is tidied by the member of a union that
receives it, and no other member looks at what is below it. Throughout, `options` are the
alternatives of a field's schema.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from enum import Enum
from typing import Any

from mcp_tools.conf import get_settings
from mcp_tools.exceptions import InvalidArguments
from mcp_tools.protocol import JSON
from mcp_tools.protocol.messages import count_values
from mcp_tools.protocol.numbers import decode, encode
from mcp_tools.protocol.schemas import ALL_TYPES, branches, choices_of, type_of, types_of
from mcp_tools.schemas.choices import choice_for
from mcp_tools.schemas.errors import (
    MAX_COLLECTED,
    Misfit,
    Path,
    dotted,
    refuse,
    unknown_argument,
)
from mcp_tools.schemas.json_schema import (
    ALIASES,
    CONVERTED,
    FORM,
    HOLDERS,
    ITEM_NAMES,
    KEYS,
    LABELS,
)
from mcp_tools.schemas.values import can_mean, key_identity, tidy_scalar

BLANKS = (None, "", "null")  # What clients send for an argument that they mean to leave out.

_MAX_DEPTH = 100
_MAX_READINGS = 1_000  # Of any one value.


class Tidier:
    """One pass over a call's arguments. Validation comes after it and stays exact.

    It raises InvalidArguments at once for arguments that would be costly even to refuse. To know
    that, it counts each value's `readings`: how many members of unions will validate it.
    """

    def __init__(self, schema: JSON, *, strict: bool = True, partial: bool = False) -> None:
        """With `strict`, an object takes only the keys it lists, unless it says otherwise.

        With `partial`, as in a PATCH, an object may lack the keys that it requires.
        """
        self.root, self.strict, self.partial = schema, strict, partial
        self.problems: list[str] = []
        self.size = 0  # How many values validation will read, counting each further reading.
        self.missing: list[str] = []  # The required keys that nested objects lack.
        self._decoded_values = self._rereadings = 0
        self._known: dict[tuple[int, ...], tuple[list[JSON], frozenset[str]]] = {}

    def tidy(self, arguments: JSON, verbatim: Collection[str] = ()) -> JSON:
        """The arguments named in `verbatim` are passed on as they are."""
        skipped = set(verbatim)
        for name in get_settings().IGNORED_ARGUMENTS:
            if field_for(name, self.root) is None:
                skipped.add(name)
        others = {key: value for key, value in arguments.items() if key not in skipped}
        return self._object(others, [self.root], (), 1) | {key: arguments[key] for key in verbatim}

    def _value(self, value: Any, schemas: list[Any], path: Path, readings: int) -> Any:
        self._count(path, readings)
        if value is None:
            return None
        options, types = self._options(schemas)
        if isinstance(value, str):
            if value == "null" and "null" in types and not can_mean(value, options):
                return None
            if (choice := _chosen(value, options)) != value:
                return choice
            if "string" not in types:
                value = self._decoded(value, types, path)
            elif len(options) == 1 and "contentSchema" in options[0]:
                return self._json_text(value, options[0]["contentSchema"], path, readings)
        if isinstance(value, dict):
            if named := [_as_object(each) for each in options if ITEM_NAMES in each]:
                return self._member(value, options + named, path, readings)
            if types - {"null"} == {"array"} and not any(CONVERTED in each for each in options):
                # A serializer would take its keys. These are pydantic's words, so that its own
                # report is dropped as a duplicate.
                self._note(self.problems, f"{dotted(path)}: Input should be a valid array")
            return self._member(value, options, path, readings)
        if isinstance(value, list):
            fitting = [option for option in options if "array" in types_of(option)]
            return self._array(value, fitting, path, readings) if fitting else value
        try:
            return tidy_scalar(value, options, types)
        except Misfit as misfit:
            self._note(self.problems, f"{dotted(path)}: {misfit}")
            return value

    def _json_text(self, text: str, schema: Any, path: Path, readings: int) -> Any:
        """Text that its field will decode, as pydantic's Json does."""
        value = self._decoded(text, ALL_TYPES, path)
        if value is text:
            return text
        tidied = self._value(value, [schema], path, readings)
        return text if tidied == value else encode(tidied)

    def _member(self, value: JSON, options: list[JSON], path: Path, readings: int) -> JSON:
        if not (fitting := closest(value, options)):
            return value
        tidied = self._object(value, fitting, path, readings)
        # Validation chooses again, and what told the members apart may have been left out.
        if len(rivals := closest(tidied, options)) > len(fitting):
            return self._object(tidied, rivals, path, readings)
        return tidied

    def _array(self, value: list[Any], options: list[JSON], path: Path, readings: int) -> list[Any]:
        return [
            self._value(
                item,
                [_item_schema(option, index) for option in options],
                (*path, index),
                readings * len(options),
            )
            for index, item in enumerate(value)
        ]

    def _object(self, value: JSON, options: list[JSON], path: Path, readings: int) -> JSON:
        """There are several options if it fits them equally well. Validation then tries each."""
        tidied = {}
        filled: dict[Any, Path] = {}  # Where each field got its value from.
        for key, item in value.items():
            fields = [field_for(key, option) for option in options]
            schemas = [
                self._extras(option, path) if field is None else field
                for option, field in zip(options, fields, strict=True)
            ]
            if schemas[0] is False:
                self._refuse_key((*path, key), options[0])
            elif key in options[0].get(HOLDERS, ()):
                routes = options[0][HOLDERS][key]
                tidied[key] = self._holder(item, routes, options[0], (*path, key), filled)
            elif None in fields or not self._is_left_out(item, key, options, schemas):
                schemas = [schema for schema in schemas if schema is not False]
                new_key, name = self._key(key, options, path)
                tidied[new_key] = self._value(item, schemas, (*path, key), readings * len(schemas))
                self._fill(name, (*path, key), filled)
        if path and not self.partial:
            # Validation reports these, unless there are so many that it must not start.
            for name in _missing_from(tidied, options[0]):
                self._note(self.missing, f"{dotted((*path, name))}: Field required")
        return tidied

    def _key(self, key: str, objects: list[JSON], path: Path) -> tuple[str, Any]:
        """The key as it is passed on, and the field or entry that it fills."""
        if len(objects) > 1 or KEYS not in objects[0]:
            return key, name_for(key, objects[0])
        options, types = self._options([objects[0][KEYS]])
        try:
            key = tidy_scalar(key, options, types)
        except Misfit as misfit:
            self._note(self.problems, f"{dotted((*path, key))}: {misfit}")
        return key, key_identity(key, options, types)

    def _fill(self, name: Any, path: Path, filled: dict[Any, Path]) -> None:
        if (other := filled.setdefault(name, path)) != path:
            shared = next(i for i, step in enumerate(other) if step != path[i])
            problem = f"It is another name for {dotted(other[shared:])}. Send only one of the two."
            self._note(self.problems, f"{dotted(path)}: {problem}")

    def _holder(
        self, value: Any, routes: list[Any], owner: JSON, path: Path, filled: dict[Any, Path]
    ) -> Any:
        """A value on the way to fields that have an AliasPath. A route is a name and its steps."""
        if names := [name for name, *steps in routes if not steps]:
            self._fill(names[0], path, filled)
            return self._value(value, [owner["properties"][names[0]]], path, 1)
        self._count(path, 1)
        if isinstance(value, str):
            value = self._decoded(value, frozenset({"array", "object"}), path)
        if not isinstance(value, dict | list):
            if value not in BLANKS:
                self._note(self.problems, f"{dotted(path)}: Input should be an object or an array.")
            return value
        tidied = value.copy()
        for key in value if isinstance(value, dict) else range(len(value)):
            steps = (key, key - len(value)) if isinstance(key, int) else (key,)
            if inner := [[name, *rest] for name, step, *rest in routes if step in steps]:
                tidied[key] = self._holder(value[key], inner, owner, (*path, key), filled)
            elif self.strict:
                valid = dict.fromkeys(str(route[1]) for route in routes)
                self._refuse_key((*path, key), {"properties": valid})
        return tidied

    def _is_left_out(self, value: Any, key: str, objects: list[JSON], fields: list[Any]) -> bool:
        """Whether the value is a blank that stands for the field's default."""
        if value not in BLANKS or FORM in objects[0]:
            return False
        if any(name_for(key, each) in each.get("required", ()) for each in objects):
            return False
        options, types = self._options(fields)
        if value is not None and can_mean(value, options):
            return False
        return value == "" or "null" not in types

    def _decoded(self, text: str, types: frozenset[str], path: Path) -> Any:
        """A value that was sent as JSON text, where it cannot have been meant as text."""
        encoded, limit = text.encode(), get_settings().MAX_VALUES
        self._decoded_values += count_values(encoded) - 1
        if self._decoded_values > limit:
            problem = f"With its JSON text, the request has over {limit:,} values (MAX_VALUES)."
            raise InvalidArguments([f"{dotted(path)}: {problem} Send less at a time."])
        with suppress(ValueError):
            value = decode(encoded)
            kinds = {type_of(value)}
            if kinds & {"integer", "number"}:
                kinds = {"integer", "number"}
            if value is not None and kinds & types:
                return value
        return text

    def _options(self, schemas: list[Any]) -> tuple[list[JSON], frozenset[str]]:
        """The alternatives of some schemas, each once, and the types that they allow."""
        key = tuple(map(id, schemas))
        if key not in self._known:
            found = {id(each): each for schema in schemas for each in branches(schema, self.root)}
            options = list(found.values())
            self._known[key] = options, frozenset().union(*map(types_of, options))
        return self._known[key]

    def _extras(self, option: JSON, path: Path) -> Any:
        """The schema for the keys that an object does not list, or False if it takes none."""
        if patterns := option.get("patternProperties"):
            is_sole = len(patterns) == 1 and not option.get("additionalProperties")
            return next(iter(patterns.values())) if is_sole else True
        is_closed = self.strict and (option.get("properties") or not path)
        return option.get("additionalProperties", not is_closed)

    def _count(self, path: Path, readings: int) -> None:
        if len(path) > _MAX_DEPTH:
            raise InvalidArguments([f"{path[0]}: Nested more than {_MAX_DEPTH} levels deep."])
        self.size += readings
        if readings == 1:
            return
        self._rereadings += readings - 1
        if readings > _MAX_READINGS or self._rereadings > 4 * get_settings().MAX_VALUES:
            problem = (
                "Too many of its nested values fit several of the alternatives equally well. "
                "Give each the field that says which one it is, or nest less."
            )
            raise refuse([*self.problems, f"{path[0]}: {problem}"])

    def _refuse_key(self, path: Path, option: JSON) -> None:
        problem = unknown_argument(path, option.get("properties", ()), len(self.problems))
        self._note(self.problems, problem)

    def _note(self, problems: list[str], problem: str) -> None:
        problems.append(problem)
        if len(problems) >= MAX_COLLECTED:
            raise refuse(self.problems + self.missing)


def _chosen(text: str, options: list[JSON]) -> Any:
    """The choice that has this label, where nothing but a choice is taken. Or else the text."""
    if not text or not any(LABELS in each for each in options):
        return text
    choices = [each for each in options if types_of(each) != {"null"}]
    if all(LABELS in each and CONVERTED not in each for each in choices):
        with suppress(Misfit):  # Validation refuses it.
            return choice_for(text, {key: name for each in choices for key, name in each[LABELS]})
    return text


def _as_object(option: JSON) -> JSON:
    fields = zip(option[ITEM_NAMES], option.get("prefixItems", ()), strict=False)
    return {"type": "object", "properties": dict(fields)}


def _item_schema(option: JSON, index: int) -> Any:
    first = option.get("prefixItems", ())
    return first[index] if index < len(first) else option.get("items")


# Objects: the field that a key fills, and the member of a union that fits best


# How badly an object fits one option of a schema. The lowest is the best.
Distance = Callable[[JSON, JSON], tuple[int, ...]]


def field_for(key: str, option: JSON) -> Any:
    """The schema of the field that a key fills, or None if the object has no such field."""
    if key in option.get(HOLDERS, ()):
        return {}
    return option.get("properties", {}).get(name_for(key, option))


def name_for(key: str, option: JSON) -> str:
    name: str = option[ALIASES].get(key, key) if ALIASES in option else key
    return name


def _missing_from(keys: Collection[str], option: JSON) -> list[str]:
    missing = [name for name in option.get("required", ()) if name not in keys]
    if missing and (ALIASES in option or HOLDERS in option):
        filled = {name_for(key, option) for key in keys}
        filled.update(route[0] for key in keys for route in option.get(HOLDERS, {}).get(key, ()))
        return [name for name in missing if name not in filled]
    return missing


def argument_distance(value: JSON, option: JSON) -> tuple[int, ...]:
    """A member that can take the object comes first, and then one whose tag it has."""
    extras = option.get("additionalProperties", not option.get("properties"))
    right = wrong = unknown = misfits = 0
    for key, item in value.items():
        if (field := field_for(key, option)) is None and extras is False:
            unknown += 1
        elif item in BLANKS and key not in option.get("required", ()):
            continue
        elif isinstance(field, dict) and (choices := choices_of(field)):
            if item in choices or str(item) in map(str, choices):
                right += 1
            else:
                wrong += 1
        elif not _may_fit(item, extras if field is None else field):
            misfits += 1
        elif isinstance(item, dict) and isinstance(field, dict):  # A tag may be one level down.
            inner = field.get("properties", {})
            tags = [n for n in item if isinstance(inner.get(n), dict) and "const" in inner[n]]
            right += sum(item[name] == inner[name]["const"] for name in tags)
            wrong += sum(item[name] not in (inner[name]["const"], *BLANKS) for name in tags)
    faults = wrong + unknown + len(_missing_from(value, option))
    if faults:
        return 1, -right, faults, unknown, misfits
    return 0, misfits, -right


def result_distance(value: JSON, option: JSON) -> tuple[int, ...]:
    """A result may have more keys than its shape shows, and values that are not yet JSON."""
    wrong = right = 0
    for key, item in value.items():
        field = field_for(key, option)
        if isinstance(field, dict) and (choices := choices_of(field)):
            if (item.value if isinstance(item, Enum) else item) not in choices:
                wrong += 1
            elif "const" in field:
                right += 1
    return wrong, len(_missing_from(value, option)), -right


def closest(value: JSON, options: list[JSON], distance: Distance = argument_distance) -> list[JSON]:
    """The options that an object fits best. There are several only if nothing tells them apart."""
    objects = [option for option in options if "object" in types_of(option)]
    if len(objects) < 2:
        return objects
    distances = [distance(value, option) for option in objects]
    least = min(distances)
    return [option for option, each in zip(objects, distances, strict=True) if each == least]


def _may_fit(value: Any, schema: Any) -> bool:
    kinds = {"integer", "number"} if type(value) is int else {type_of(value)}
    return any(
        kinds & types_of(option) and value in (choices_of(option) or [value])
        for option in branches(schema, {})
    )
