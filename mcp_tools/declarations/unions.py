"""Which member of a union an object is meant for.

Tidying and validation both ask here, so an object is tidied by the member that receives it, and
no other member looks at what is below it.
"""

from collections.abc import Callable, Collection
from enum import Enum
from typing import Any

from mcp_tools.declarations.scalars import BLANKS
from mcp_tools.declarations.schemas import ALIASES, HOLDERS
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import branches, choices_of, type_of, types_of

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


def missing_from(keys: Collection[str], option: JSON) -> list[str]:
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
    faults = wrong + unknown + len(missing_from(value, option))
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
    return wrong, len(missing_from(value, option)), -right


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
