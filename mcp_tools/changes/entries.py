"""What happened to one row: made from a statement's effect, and turned into plain data."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from django.db.models import CharField, Model, TextField

from mcp_tools.changes.data import FieldChange, RowChange
from mcp_tools.changes.links import has_links, links_in
from mcp_tools.changes.tables import Key, Rows, Table, Values
from mcp_tools.changes.values import Masking, exact, is_same
from mcp_tools.changes.writes import Effect
from mcp_tools.database import watcher
from mcp_tools.models.changes import Action
from mcp_tools.secrets.masking import MASK

Cells = dict[str, Any]  # Exact values, by the fields' names.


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
        size = 0
        for cells in filter(None, (self.before, self.after)):
            for cell in cells.values():
                size += len(str(cell))
        return size

    def then(self, later: "Entry") -> "Entry":
        """The two as one change."""
        former = (self.subject.name, *self.subject.keywords)
        keywords = tuple(dict.fromkeys((*former, *later.subject.keywords)))[:10]
        return later._replace(
            subject=later.subject._replace(keywords=keywords),
            before=None if self.before is None else {**(later.before or {}), **self.before},
            after=None if later.after is None else {**(self.after or {}), **later.after},
        )


def entries_of(effect: Effect, connection: Any, masking: Masking) -> Iterator[Entry]:
    before, after = dict(effect.before), dict(effect.after)
    for key in before.keys() & after.keys():
        if all(map(is_same, before[key].values(), after[key].values())):
            del before[key], after[key]
    if not effect.table.link:
        yield from _row_entries(effect.table, before, after, connection, masking)
    if has_links(effect.table):
        yield from _link_entries(effect.table, before, after, connection, masking)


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
    old, new = links_in(table, before, connection), links_in(table, after, connection)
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
    names, texts = [], []
    for values in states:
        safe, own = {}, []
        for field in table.model._meta.concrete_fields:
            if field.attname in values:
                masking.learn(field, value := values[field.attname])
                safe[field.attname] = MASK if masking.hides(field, value) else value
                if (
                    value
                    and isinstance(field, CharField | TextField)
                    and not masking.is_secret(field)
                ):
                    own.append(value)
                    texts += [value] if field.unique else []
        names.append(_name(table.model, safe, connection.alias, own[0] if own else ""))
    name, *keywords = (masking.name(str(each)) for each in (*(names or [""]), *texts))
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
