"""Rows that tie something to an object, such as its tags, and so are a change to that object."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from django.apps import apps
from django.core.exceptions import ValidationError
from django.db import router
from django.db.models import ManyToManyField

from mcp_tools.changes.tables import Key, Rows, Table, Values, table_of


class Link(NamedTuple):
    owner: Table
    key: Key  # The owner's.
    name: str  # Of the owner's field.
    other_field: Any  # The column that says what was tied to it.
    other: Any


def has_links(table: Table) -> bool:
    return bool(_many_to_many_fields(table) or _generic_relations(table))


def links_in(table: Table, rows: Rows, connection: Any) -> dict[Link, None]:
    """As a set that keeps their order."""
    return dict.fromkeys([*_many_to_many(table, rows), *_generic(table, rows, connection)])


def _many_to_many(table: Table, rows: Rows) -> Iterator[Link]:
    for field in _many_to_many_fields(table):
        own = table.model._meta.get_field(field.m2m_field_name())
        other = table.model._meta.get_field(field.m2m_reverse_field_name())
        if own in table.fields and other in table.fields and own.target_field.primary_key:
            for row in rows.values():
                if (pk := row[own.attname]) is not None:
                    yield Link(table_of(field.model), (pk,), field.name, other, row[other.attname])


def _generic(table: Table, rows: Rows, connection: Any) -> Iterator[Link]:
    types: dict[Any, Rows] = {}
    for field in _generic_relations(table):
        kind = table.model._meta.get_field(field.content_type_field_name)
        pk_field = table.model._meta.get_field(field.object_id_field_name)
        is_here = router.db_for_write(field.model) == router.db_for_write(table.model)
        if not (is_here and kind in table.fields and pk_field in table.fields):
            continue
        if kind not in types:  # ContentType's manager might write, or fail the transaction.
            keys = list({(row[kind.attname],) for row in rows.values()})
            types[kind] = table_of(kind.related_model).get(connection, keys)
        for row in rows.values():
            if _label(types[kind].get((row[kind.attname],))) != field.model._meta.label_lower:
                continue
            with suppress(ValidationError):  # No constraint makes it a valid key.
                if (pk := field.model._meta.pk.to_python(row[pk_field.attname])) is not None:
                    other = table.pk_fields[0]
                    yield Link(table_of(field.model), (pk,), field.name, other, row[other.attname])


def _label(content_type: Values | None) -> str:
    return f"{content_type['app_label']}.{content_type['model']}" if content_type else ""


@cache
def _many_to_many_fields(table: Table) -> list[Any]:
    if table.link:
        return [table.link]
    return [
        field
        for model in apps.get_models()
        for field in model._meta.local_many_to_many
        if isinstance(field, ManyToManyField)
        and field.remote_field.through is table.model
        and table_of(model).is_recorded
    ]


@cache
def _generic_relations(table: Table) -> list[Any]:
    """Told by their shape, since contenttypes may not be installed."""
    return [
        field
        for model in apps.get_models()
        for field in model._meta.private_fields
        if hasattr(field, "object_id_field_name")
        and field.related_model is table.model
        and table_of(model).is_recorded
    ]
