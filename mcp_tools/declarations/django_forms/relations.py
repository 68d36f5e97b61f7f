"""Finding a relation's id by name, among the choices that its field allows."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import CharField, Q, QuerySet

from mcp_tools.declarations.django_forms.markup import text_of
from mcp_tools.declarations.scalars import Misfit
from mcp_tools.protocol.errors import quoted

MAX_READ = 2_000  # Names are made in Python, so each row must be loaded to be compared.
MAX_SHOWN = 20


def key_of(field: Any) -> Any:
    """The model field whose values a ModelChoiceField takes."""
    options = field.queryset.model._meta
    return options.get_field(field.to_field_name) if field.to_field_name else options.pk


def id_for(field: Any, value: Any, findable: QuerySet[Any]) -> Any:
    """An id is left for the form to check. Raises Misfit for a name that is not one row's."""
    if isinstance(value, dict) and value.keys() <= {"id", "name"}:  # As results show it.
        if "id" not in value:
            return _id_of_name(field, str(value.get("name", "")), findable)
        value = value["id"]
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise Misfit("Input should be an id or a name.")
    if isinstance(value, str) and not _is_id(field, value):
        return _id_of_name(field, value, findable)
    return value


def pick(name: str, names: Mapping[Any, str], *, is_complete: bool = True) -> Any:
    """The one id that has this name. Raises Misfit, with the nearest ones."""
    wanted = name.casefold().split()
    exact = {key: each for key, each in names.items() if each.casefold().split() == wanted}
    if len(exact) == 1 and is_complete:
        return next(iter(exact))
    near = {key: each for key, each in names.items() if all(w in each.casefold() for w in wanted)}
    if near:
        raise Misfit(f"Send the id of the one that you mean: {listed(exact | near)}.")
    problem = f"No choice is named {quoted(name)}."
    raise Misfit(f"{problem} Choose from: {listed(names)}." if names else problem)


def listed(names: Mapping[Any, str]) -> str:
    shown = [f"{key} = {name}" for key, name in islice(names.items(), MAX_SHOWN)]
    if len(names) > MAX_SHOWN:
        shown.append("and more, which part of a name will find")
    return "; ".join(shown)


def _is_id(field: Any, text: str) -> bool:
    key = key_of(field)
    try:
        value = key.to_python(text)
    except ValidationError:
        return False
    return not isinstance(value, str) or field.queryset.filter(**{key.name: value}).exists()


def _id_of_name(field: Any, name: str, rows: QuerySet[Any]) -> Any:
    is_complete = not rows[MAX_READ:].exists()
    if not is_complete:
        rows = _narrowed(rows, name)
    names = {
        field.prepare_value(row): text_of(field.label_from_instance(row)) for row in rows[:MAX_READ]
    }
    if not is_complete:  # Or what is listed would tell what the rows' other columns hold.
        words = name.casefold().split()
        names = {
            key: each for key, each in names.items() if all(w in each.casefold() for w in words)
        }
    return pick(name, names, is_complete=is_complete)


def _narrowed(rows: QuerySet[Any], name: str) -> QuerySet[Any]:
    """By each word that some row has. The others may come from outside the row's own columns."""
    columns = [each.name for each in rows.model._meta.fields if isinstance(each, CharField)]
    for word in name.split()[:10]:
        tests = [(f"{column}__icontains", word.strip(",.:;()")) for column in columns]
        if (fewer := rows.filter(Q(*tests, _connector=Q.OR))).exists():
            rows = fewer
    return rows
