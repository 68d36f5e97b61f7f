"""What happened to one row: made from a statement's effect, and turned into plain data."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from mcp_tools.calls.changes.data import FieldChange, RowChange
from mcp_tools.calls.changes.links import has_links, links_in
from mcp_tools.calls.changes.tables import Key, Rows, Table, Values
from mcp_tools.calls.changes.values import MAX_NAME, Cell, Masking
from mcp_tools.calls.changes.writes import Effect
from mcp_tools.calls.redaction import storable
from mcp_tools.models.changes import Action

Cells = dict[str, Cell]  # By the fields' names.


@dataclass(frozen=True)
class Subject:
    """The object that a row is part of. For a link, the one that has the field."""

    table: Table
    key: Key
    pk: str
    name: str
    keywords: tuple[str, ...]


@dataclass(frozen=True)
class Entry:
    table: Table
    key: Key
    subject: Subject
    before: Cells | None  # None if there was no such row. An update has only what it changed.
    after: Cells | None
    is_link: bool = False  # Its one cell has the name of the subject's field, and the other end.

    @property
    def size(self) -> int:
        cells = [*(self.before or {}).values(), *(self.after or {}).values()]
        return sum(cell.size for cell in cells)

    def then(self, later: "Entry") -> "Entry":
        """The two as one change."""
        former = (self.subject.name, *self.subject.keywords)
        keywords = tuple(dict.fromkeys((*former, *later.subject.keywords)))[:10]
        return replace(
            later,
            subject=replace(later.subject, keywords=keywords),
            before=None if self.before is None else {**(later.before or {}), **self.before},
            after=None if later.after is None else {**(self.after or {}), **later.after},
        )


def entries_of(effect: Effect, connection: Any, masking: Masking) -> Iterator[Entry]:
    changed = [
        key for key in effect.before | effect.after if _differs(key, effect.before, effect.after)
    ]
    before = {key: effect.before[key] for key in changed if key in effect.before}
    after = {key: effect.after[key] for key in changed if key in effect.after}
    if not effect.table.link:
        yield from _row_entries(effect.table, before, after, connection, masking)
    if has_links(effect.table):
        yield from _link_entries(effect.table, before, after, connection, masking)


def _row_entries(
    table: Table, before: Rows, after: Rows, connection: Any, masking: Masking
) -> Iterator[Entry]:
    for key, row in _with_inherited(table, before | after, connection).items():
        old, new = before.get(key), after.get(key)
        fields = table.fields
        if old and new:
            fields = [f for f in fields if not _is_same(old[f.attname], new[f.attname])]
        old_cells, new_cells = (
            None if values is None else {f.name: masking.cell(f, values[f.attname]) for f in fields}
            for values in (old, new)
        )
        is_renamed = old and new and any(isinstance(old[f.attname], str) for f in fields)
        states = [row, row | old] if old and is_renamed else [row]
        subject = _subject(table, key, states, connection, masking)
        yield Entry(table, key, subject, old_cells, new_cells)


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
            subjects[owner, key] = _subject(owner, key, [rows.get(key)], connection, masking)
    for link in links:
        cells = {link.name: masking.cell(link.other_field, link.other)}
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
    changed = [(entry, fields) for entry in entries if (fields := _field_changes(entry))]
    heirs = {
        (ancestor, entry.subject.key): entry.subject.table
        for entry, _ in sorted(changed, key=lambda each: len(_lineage(each[0].subject.table)))
        for ancestor in _lineage(entry.subject.table)
    }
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


def _differs(key: Key, before: Rows, after: Rows) -> bool:
    if key not in before or key not in after:
        return True
    return not all(map(_is_same, before[key].values(), after[key].values()))


def _is_same(old: Any, new: Any) -> bool:
    if isinstance(old, memoryview):
        return bool(old == new)
    return repr(old) == repr(new)  # Unlike ==, it tells true from 1 in JSON, and NaN is itself.


def _with_inherited(table: Table, rows: Rows, connection: Any) -> Rows:
    """An object's name may rest on its parents' fields."""
    for ancestor in _lineage(table)[1:]:
        inherited = ancestor.get(connection, list(rows))
        rows = {key: inherited.get(key, {}) | values for key, values in rows.items()}
    return rows


def _lineage(table: Table) -> list[Table]:
    return [table, *_lineage(table.parent)] if table.parent else [table]


def _subject(
    table: Table, key: Key, states: list[Any], connection: Any, masking: Masking
) -> Subject:
    """`states` are its values now, and perhaps as they were."""
    known: list[Values] = list(filter(None, states))
    names = [masking.name(table.model, values, connection.alias) for values in known]
    texts = [text for values in known for text in masking.unique_texts(table.model, values)]
    parts = (masking.cell(*each).plain for each in zip(table.pk_fields, key, strict=True))
    pk = storable(",".join(map(str, parts)), MAX_NAME)
    return Subject(table, key, pk, names[0] if names else "", (*names[1:], *texts))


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
        other = [cell.plain]
        return [{"name": name, "added": other if after else [], "removed": [] if after else other}]
    changes: list[FieldChange] = []
    for field in entry.table.fields:
        old, new = before.get(field.name), after.get(field.name)
        if old and new and old.fingerprint != new.fingerprint:
            changes.append({"name": field.name, "old": old.plain, "new": new.plain})
        elif old and not new:
            changes.append({"name": field.name, "old": old.plain})
        elif new and not old:
            changes.append({"name": field.name, "new": new.plain})
    return changes


def _add_field(fields: list[FieldChange], field: FieldChange) -> None:
    for other in fields:
        if other["name"] == field["name"] and "added" in field:
            other["added"] += field["added"]
            other["removed"] += field["removed"]
            return
    fields.append(field)
