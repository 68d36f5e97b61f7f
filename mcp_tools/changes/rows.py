"""What happened to each row and link that was written, and to the object that it is part of."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from django.apps import apps
from django.core.exceptions import ValidationError
from django.db import router
from django.db.models import CharField, ManyToManyField, Model, TextField

from mcp_tools.changes.data import FieldChange, RowChange
from mcp_tools.changes.tables import Key, Rows, Table, Values, table_of
from mcp_tools.changes.values import Masking, exact, is_same, size_of
from mcp_tools.changes.writes import Effect
from mcp_tools.database import watcher
from mcp_tools.models.audit import Action
from mcp_tools.secrets.masking import MASK
from mcp_tools.secrets.policy import names_a_secret_setting

CELL_OVERHEAD = 40

Cells = dict[str, Any]  # Exact values, by the fields' names.


class Link(NamedTuple):
    """What ties something to an object, such as a tag, and so is a change to that object."""

    owner: Table
    key: Key  # The owner's.
    name: str  # Of the owner's field.
    other: Any  # The key of what was tied to it.


class Subject(NamedTuple):
    """The object that a row is part of. For a link, the one that has the field."""

    table: Table
    key: Key
    pk: str
    name: str
    keywords: tuple[str, ...]


class Entry(NamedTuple):
    table: Table
    key: Key
    subject: Subject
    before: Cells | None  # None if there was no such row. An update has only what it changed.
    after: Cells | None
    is_link: bool = False  # Its one cell has the name of the subject's field, and the other end.

    @property
    def size(self) -> int:
        """Roughly what it takes to keep, in characters."""
        cells = (*(self.before or {}).values(), *(self.after or {}).values())
        return sum(map(size_of, cells)) + CELL_OVERHEAD * len(cells)

    def leads_to(self, later: "Entry") -> bool:
        """False if something that was not recorded changed the row between the two."""
        if self.after is None or later.before is None:
            return self.after is later.before
        return all(is_same(self.after[k], v) for k, v in later.before.items() if k in self.after)

    def then(self, later: "Entry") -> "Entry":
        """The two as one change."""
        former = (self.subject.name, *self.subject.keywords)
        keywords = tuple(dict.fromkeys((*former, *later.subject.keywords)))[:10]
        return later._replace(
            subject=later.subject._replace(keywords=keywords),
            before=None if self.before is None else {**(later.before or {}), **self.before},
            after=None if later.after is None else {**(self.after or {}), **later.after},
        )


def differences(effect: Effect) -> tuple[Rows, Rows]:
    """The rows before and after, without those that are as they were."""
    before, after = dict(effect.before), dict(effect.after)
    for key in before.keys() & after.keys():
        if all(map(is_same, before[key].values(), after[key].values())):
            del before[key], after[key]
    return before, after


def entries_of(
    table: Table, before: Rows, after: Rows, connection: Any, masking: Masking
) -> Iterator[Entry]:
    for field in filter(masking.is_secret, table.fields):
        for values in (*before.values(), *after.values()):
            masking.learn(field, values[field.attname])
    if not table.link:
        yield from _row_entries(table, before, after, connection, masking)
    if _has_links(table):
        yield from _link_entries(table, before, after, connection, masking)


def _row_entries(
    table: Table, before: Rows, after: Rows, connection: Any, masking: Masking
) -> Iterator[Entry]:
    for key, row in _with_inherited(table, before | after, connection).items():
        old, new = before.get(key), after.get(key)
        fields, states = table.fields, [row]
        if old and new:
            fields = [f for f in fields if not is_same(old[f.attname], new[f.attname])]
            if any(isinstance(old[field.attname], str) for field in fields):
                states.append(row | old)  # It may have had another name.
        subject = _subject(table, key, states, connection, masking)
        yield Entry(table, key, subject, _cells(fields, old), _cells(fields, new))


def _cells(fields: list[Any], values: Values | None) -> Cells | None:
    if values is None:
        return None
    return {field.name: exact(values[field.attname]) for field in fields}


def _link_entries(
    table: Table, before: Rows, after: Rows, connection: Any, masking: Masking
) -> Iterator[Entry]:
    old, new = _links_in(table, before, connection), _links_in(table, after, connection)
    links = [link for link in old | new if (link in old) != (link in new)]
    subjects = {}
    for owner in {link.owner for link in links}:
        keys = list({link.key for link in links if link.owner is owner})
        rows = _with_inherited(owner, owner.get(connection, keys), connection)
        for key in keys:
            states = [rows[key]] if key in rows else []
            subjects[owner, key] = _subject(owner, key, states, connection, masking)
    for link in links:
        cells = {link.name: exact(link.other)}
        # It is known by its two ends: set() may delete a link and make it again.
        yield Entry(
            table,
            link,
            subjects[link.owner, link.key],
            before=cells if link in old else None,
            after=cells if link in new else None,
            is_link=True,
        )


def as_data(entries: Iterable[Entry], database: str) -> list[RowChange]:
    """One change for each object, with its inherited fields and its links."""
    changed = []
    heirs: dict[tuple[Table, Key], Table] = {}  # The last table of each object's line of descent.
    for entry in entries:
        if fields := _field_changes(entry):
            changed.append((entry, fields))
            table, key = entry.subject.table, entry.subject.key
            for ancestor in table.lineage:
                if len(table.lineage) >= len(heirs.get((ancestor, key), table).lineage):
                    heirs[ancestor, key] = table
    objects: dict[tuple[Table, Key], RowChange] = {}
    for entry, fields in changed:
        subject = entry.subject
        table = heirs[subject.table, subject.key]
        row = objects.setdefault(
            (table, subject.key),
            RowChange(
                database=database,
                model=table.label,
                pk=subject.pk,
                name=subject.name,
                keywords="",
                action=Action.UPDATED.value,
                fields=[],
            ),
        )
        if entry.table is table and not entry.is_link:
            row["name"], row["action"] = subject.name, _action(entry).value
        words = (*row["keywords"].split("\n"), subject.name, *subject.keywords)
        row["keywords"] = "\n".join(filter(None, dict.fromkeys(words)))
        for field in fields:
            _add_field(row["fields"], field)
    return list(objects.values())


def _with_inherited(table: Table, rows: Rows, connection: Any) -> Rows:
    """An object's name may rest on its parents' fields."""
    for ancestor in table.ancestors:
        inherited = ancestor.get(connection, list(rows))
        rows = {key: inherited.get(key, {}) | values for key, values in rows.items()}
    return rows


def _subject(
    table: Table, key: Key, states: list[Values], connection: Any, masking: Masking
) -> Subject:
    """`states` are its values now, and perhaps as they were. It has none if it is gone."""
    names, unique = [], []
    for values in states:
        if table.setting:
            key_name, value_name = (field.attname for field in table.setting)
            if names_a_secret_setting(values.get(key_name)):
                masking.learn_setting(values.get(value_name))
                values = values | {value_name: MASK}
                unique.append(values[key_name])  # is_secret_setting() looks among the keywords.
        fields = [field for field in table.model._meta.concrete_fields if field.attname in values]
        safe, texts = {}, []
        for field in fields:
            masking.learn(field, value := values[field.attname])
            safe[field.attname] = MASK if masking.hides(field, value) else value
            if value and isinstance(field, CharField | TextField) and not masking.is_secret(field):
                texts.append(value)
                unique += [value] if field.unique else []
        names.append(_name(table.model, safe, connection.alias, texts[0] if texts else ""))
    texts = [*(names or [""]), *unique]
    name, *keywords = (masking.name(str(each), is_for_display=False) for each in texts)
    pk = ",".join(str(exact(part)) for part in key)
    return Subject(table, key, pk, name, tuple(keywords))


def _name(model: Any, values: Values, database: str, otherwise: Any) -> Any:
    """What __str__() says, if it needs no query."""
    if model.__str__ is not Model.__str__:
        with suppress(Exception), watcher.only(_refuse):
            return str(model.from_db(database, list(values), list(values.values())))
    return otherwise


def _refuse(*statement: Any) -> None:
    raise RuntimeError("Recording runs none of the project's queries, which might fail or write.")


def _action(entry: Entry) -> Action:
    if entry.before is None:
        return Action.CREATED
    return Action.DELETED if entry.after is None else Action.UPDATED


def _field_changes(entry: Entry) -> list[FieldChange]:
    before, after = entry.before or {}, entry.after or {}
    if entry.is_link:
        if bool(before) == bool(after):
            return []
        ((name, cell),) = (before or after).items()
        other = [cell]
        return [{"name": name, "added": other if after else [], "removed": [] if after else other}]
    changes: list[FieldChange] = []
    for name in (field.name for field in entry.table.fields):
        if name in before and name in after:
            if not is_same(before[name], after[name]):
                changes.append({"name": name, "old": before[name], "new": after[name]})
        elif name in before:
            changes.append({"name": name, "old": before[name]})
        elif name in after:
            changes.append({"name": name, "new": after[name]})
    return changes


def _add_field(fields: list[FieldChange], field: FieldChange) -> None:
    for other in fields:
        if other["name"] == field["name"] and "added" in field:
            other["added"] += field["added"]
            other["removed"] += field["removed"]
            return
    fields.append(field)


# Links.


def _has_links(table: Table) -> bool:
    return bool(_many_to_many_fields(table) or _generic_relations(table))


def _links_in(table: Table, rows: Rows, connection: Any) -> dict[Link, None]:
    """As a set that keeps their order."""
    return dict.fromkeys([*_many_to_many(table, rows), *_generic(table, rows, connection)])


def _many_to_many(table: Table, rows: Rows) -> Iterator[Link]:
    for field in _many_to_many_fields(table):
        own = table.model._meta.get_field(field.m2m_field_name())
        other = table.model._meta.get_field(field.m2m_reverse_field_name())
        if own in table.fields and other in table.fields and own.target_field.primary_key:
            for row in rows.values():
                if (pk := row[own.attname]) is not None:
                    yield Link(table_of(field.model), (pk,), field.name, row[other.attname])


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
                    yield Link(table_of(field.model), (pk,), field.name, row[other.attname])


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
