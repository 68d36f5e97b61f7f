"""Putting rows back as recorded changes say that they were. It knows nothing of who asks.

The changes are first played backwards over a copy of the present rows, which finds each conflict
and writes nothing. Then only the difference is written, table by table, with none of the
project's code: what its save() methods and receivers did is among the changes already.
"""

import json
import secrets
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from django.apps import apps
from django.core.exceptions import ValidationError
from django.db import DataError, IntegrityError, connections, router, transaction
from django.db import models as django_models
from django.db.models import FileField, ForeignKey, Max, Min, QuerySet, UniqueConstraint
from django.utils.translation import gettext as _

from mcp_tools.changes.data import (
    FieldChange,
    RowChange,
    find_field,
    find_model,
    is_log,
    is_secret_setting,
    model_name,
)
from mcp_tools.changes.read_only import is_bookkeeping
from mcp_tools.changes.rows import as_data, entries_of
from mcp_tools.changes.statements import JSON_NULL, delete_raw, insert_raw, to_save
from mcp_tools.changes.tables import MAX_BATCH, NEVER_RECORDED, Key, Rows, Table, Values, table_of
from mcp_tools.changes.values import Masking, exact
from mcp_tools.secrets.masking import secrets_in
from mcp_tools.secrets.policy import is_secret_field, is_secret_model
from mcp_tools.signals import rows_restored


class Place(NamedTuple):
    """One row of one table. A many-to-many link is known by its two ends."""

    database: str
    table: Table
    key: Key


class Write(NamedTuple):
    """What a call did to one place. None stands for no row, and an update has only its fields."""

    place: Place
    old: Values | None
    new: Values | None
    row: RowChange  # The object that it is part of.


class Conflict(NamedTuple):
    """Why an object cannot be put back. `edits` lead from what a call left to what is there."""

    row: RowChange
    reason: str
    edits: Sequence[FieldChange] = ()


class NotRestored(Exception):
    """The transaction has to be rolled back."""

    def __init__(self, conflict: Conflict) -> None:
        self.conflict = conflict


class _Unfit(Exception):
    """A recorded row cannot be used, whatever the database holds."""


def is_left_alone(label: str) -> bool:
    """A log keeps what happened, and the site makes its bookkeeping again as it needs it."""
    model = find_model(label)
    return model is not None and (is_log(model) or is_bookkeeping(model))


class Restoration:
    """Takes the exact rows of each call, newest first. With `lock`, it is made to be written."""

    def __init__(self, calls: Iterable[list[RowChange]], *, lock: bool = False) -> None:
        self.conflicts: list[Conflict] = []
        writes = [write for rows in calls for write in self._writes_in(rows)]
        self._objects = {write.place: write.row for write in writes}
        self._present = _read(self._objects, lock=lock)
        self._wanted = dict(self._present)
        for write in writes:
            self._reverse(write)
        self._changed = [
            place for place in self._objects if _differ(self._present[place], self._wanted[place])
        ]
        if not self.conflicts:  # Or what is wanted is not known.
            for (database, table), places in _by_table(self._changed).items():
                self._check_dependants(database, table, places)
                self._check_references(table, places)
                self._check_unique(database, table, places)
                self._check_files(table, places)

    def changes(self) -> list[RowChange]:
        """What write() would do, as it would be recorded."""
        entries, masking = defaultdict[str, list[Any]](list), Masking()
        for (database, table), places in _by_table(self._changed).items():
            for batch in _batches(places):
                before, after = (
                    {place.key: values for place in batch if (values := side[place])}
                    for side in (self._present, self._wanted)
                )
                connection = connections[database]
                entries[database] += entries_of(table, before, after, connection, masking)
        return [row for database, each in entries.items() for row in as_data(each, database)]

    def write(self) -> None:
        """Inside a transaction on each of its databases. Raises NotRestored."""
        groups = _by_table(self._changed)
        for database in dict.fromkeys(database for database, table in groups):
            self._write_all([place for place in self._changed if place.database == database])
        # A trigger, or a field that does not store what it is given, may have had the last word.
        for place, stored in _read(self._changed).items():
            if _differ(_written(place, self._wanted[place]), stored):
                reason = _("The database did not keep the values that were put back.")
                raise NotRestored(Conflict(self._objects[place], reason))
        for (database, table), places in groups.items():
            keys = [place.key if len(place.key) > 1 else place.key[0] for place in places]
            send = partial(rows_restored.send_robust, table.model, keys=keys, using=database)
            transaction.on_commit(send, database)

    # Playing the changes backwards.

    def _writes_in(self, rows: list[RowChange]) -> Iterator[Write]:
        writes: list[Write] = []
        for row in rows:
            try:
                writes += () if is_left_alone(row["model"]) else list(_writes_of(row))
            except _Unfit as error:
                self.conflicts.append(Conflict(row, str(error)))
        added = {write.place.table for write in writes if write.old is None}
        for write in reversed(writes):
            if _replaced_a_secret(write, added):
                reason = _("A secret was replaced, and the old one is never brought back.")
                self.conflicts.append(Conflict(write.row, reason))
            yield write

    def _reverse(self, write: Write) -> None:
        place, old, new, row = write
        now, is_link = self._wanted[place], bool(place.table.link)
        if (now is None) != (new is None):
            if is_link:
                reason = _("Its %s have changed since.") % place.table.link.verbose_name
            else:
                reason = _("Another row has its key.") if now else _("It has been deleted since.")
            self.conflicts.append(Conflict(row, reason))
        elif now is None or new is None:
            self._wanted[place] = old
        else:
            fields = [each for each in place.table.fields if each.attname in new]
            edited = [each for each in fields if not _same(new[each.attname], now[each.attname])]
            # These change along with other fields, and then stay as the later edit left them.
            if edits := [f for f in edited if not (f.generated or getattr(f, "auto_now", False))]:
                changes = [
                    FieldChange(name=f.name, old=exact(new[f.attname]), new=exact(now[f.attname]))
                    for f in edits
                ]
                self.conflicts.append(Conflict(row, _("It has been changed since."), changes))
            kept = {each.attname: now[each.attname] for each in edited}
            self._wanted[place] = None if old is None else {**now, **old, **kept}

    # What the rest of the database has to say.

    def _check_dependants(self, database: str, table: Table, places: list[Place]) -> None:
        """Nothing may be left pointing at a row that is to go."""
        connection = connections[database]
        for other, fields, prefix, target in _pointers_to(table, database):
            going = self._values(places, [target], self._present, self._wanted)
            for key in self._values(places, [target], self._wanted, self._present):
                going.pop(key, None)  # Another row takes the value over.
            convert = fields[-1].to_python
            pointed = {(*prefix, convert(key[0])): place for key, place in going.items()}
            for values in self._found(connection, other, fields, list(pointed)):
                if place := pointed.pop(_of(values, fields), None):
                    link = other.link
                    name = model_name((link.model if link else other.model)._meta.label, 2)
                    if link and fields[0].name == link.m2m_field_name():
                        self._refuse(place, _("Its %s have changed since.") % link.verbose_name)
                    else:
                        self._refuse(place, _("It has gained %s that depend on it.") % name)

    def _check_references(self, table: Table, places: list[Place]) -> None:
        for field in table.fields:
            if not (isinstance(field, ForeignKey) and field.db_constraint):  # type: ignore[attr-defined]
                continue
            needed = self._values(places, [field], self._wanted, self._present)
            other, target = table_of(field.target_field.model), [field.target_field]
            database = places[0].database
            there = [*self._found(connections[database], other, target, list(needed))]
            there += self._wanted_in(database, other)
            for key in needed.keys() - {_of(values, target) for values in there}:
                reason = _("The %s that it refers to is gone.") % model_name(other.label)
                self._refuse(needed[key], reason)

    def _check_unique(self, database: str, table: Table, places: list[Place]) -> None:
        for fields in () if table.link else table.unique_fields[1:]:
            needed = self._values(places, fields, self._wanted, self._present)
            for values in self._found(connections[database], table, fields, list(needed)):
                if place := needed.pop(_of(values, fields), None):
                    names = ", ".join(str(each.verbose_name) for each in fields)
                    self._refuse(place, _("Another row has its former %s.") % names)

    def _check_files(self, table: Table, places: list[Place]) -> None:
        for field in (each for each in table.fields if isinstance(each, FileField)):
            needed = self._values(places, [field], self._wanted, self._present)
            for (name,), place in needed.items():
                if name and not field.storage.exists(str(name)):
                    self._refuse(place, _("The file of its %s is gone.") % field.verbose_name)

    def _values(
        self,
        places: list[Place],
        fields: list[Any],
        side: dict[Place, Values | None],
        other_side: dict[Place, Values | None],
    ) -> dict[Key, Place]:
        """The values of these fields, none of them null, that a place has on one side only."""
        found = {}
        for place in places:
            if values := side[place]:
                key, other = _of(values, fields), other_side[place]
                if None not in key and not (other and _of(other, fields) == key):
                    found[key] = place
        return found

    def _found(
        self, connection: Any, table: Table, fields: list[Any], keys: list[Key]
    ) -> Iterator[Values]:
        """Rows that have one of these values in those fields, and that will still have it."""
        for batch in _batches(keys):
            source = table.matching(connection, [(fields, batch)])
            # There may be millions, and one that is not ours to change is enough to refuse.
            for values in table.read(connection, source, len(self._objects) + len(batch)).values():
                place = Place(connection.alias, table, _of(values, _key_fields(table)))
                wanted = self._wanted.get(place, values)
                if wanted and _of(wanted, fields) == _of(values, fields):
                    yield values

    def _wanted_in(self, database: str, table: Table) -> list[Values]:
        own = (v for place, v in self._wanted.items() if place[:2] == (database, table))
        return list(filter(None, own))

    def _refuse(self, place: Place, reason: str) -> None:
        self.conflicts.append(Conflict(self._objects[place], reason))

    # Writing.

    def _write_all(self, places: list[Place]) -> None:
        """A unique value has to be given up before it is taken, and MySQL defers no foreign key.

        So if the usual order fails, each row is tried until none is left, or none can be written.
        Those may have swapped values, so they are given spare ones and tried once more.
        """
        # Updates come first, since a cascade in the database takes what still points at a row.
        places.sort(key=lambda each: (not self._present[each], not self._wanted[each]))
        if self._attempt(places):
            return
        for place in (left := self._write_each(places)):
            _give_up_unique_values(place, self._present[place], self._wanted[place])
        if left := self._write_each(left):
            reason = _("A constraint of the database does not allow its former values.")
            raise NotRestored(Conflict(self._objects[left[0]], reason))

    def _write_each(self, places: list[Place]) -> list[Place]:
        """Gives those that cannot be written in any order."""
        while len(left := [each for each in places if not self._attempt([each])]) < len(places):
            places = left[::-1]
        return left

    def _attempt(self, places: list[Place]) -> bool:
        try:
            with transaction.atomic(places[0].database):
                for place in places:
                    _write(place, self._present[place], self._wanted[place])
        except (IntegrityError, DataError):
            return False
        return True


def _writes_of(row: RowChange) -> Iterator[Write]:
    """An object's fields may be in several tables, and each of its links is a row."""
    model, database = find_model(row["model"]), row["database"]
    if model is None or database not in connections:
        raise _Unfit(_("Its model or its database has left the site."))
    key = _key_of(table_of(model), row)
    sides: dict[Table, tuple[Values, Values]] = defaultdict(lambda: ({}, {}))
    for change in row["fields"]:
        if (field := find_field(row["model"], change["name"])) is None:
            raise _Unfit(_("Its model has changed since."))
        if "added" in change:
            yield from _links_of(row, field, key, change)
            continue
        recorded: dict[str, Any] = {**change}
        for side, values in zip(("old", "new"), sides[table_of(field.model)], strict=True):
            if side in recorded:
                values[field.attname] = _to_python(field, recorded[side])
    for table, (old, new) in sides.items():
        if not (old and new) and len(old or new) < len(table.fields):
            raise _Unfit(_("Its model has changed since."))
        if not new and (unrecorded := _unrecorded_dependant(table)):
            reason = _("Any %s that went with it were not recorded.")
            raise _Unfit(reason % model_name(unrecorded, 2))
        yield Write(Place(database, table, key), old or None, new or None, row)


def _links_of(row: RowChange, field: Any, key: Key, change: FieldChange) -> Iterator[Write]:
    """A through model of the project's own, or a generic relation, has rows that are listed."""
    through = getattr(field.remote_field, "through", None)
    if through is None or not (table := table_of(through)).link:
        return
    own, other = ends = _key_fields(table)
    if len(table.fields) > len(ends) + 1:  # Such as the links' order.
        raise _Unfit(_("Not all about its %s was recorded.") % field.verbose_name)
    for is_new, keys in ((True, change["added"]), (False, change["removed"])):
        for each in keys:
            link = {own.attname: key[0], other.attname: _to_python(other, each)}
            place = Place(row["database"], table, _of(link, ends))
            yield Write(place, None, link, row) if is_new else Write(place, link, None, row)


def _key_of(table: Table, row: RowChange) -> Key:
    fields = table.pk_fields
    parts = row["pk"].split(",") if len(fields) > 1 else [row["pk"]]
    try:
        return tuple(field.to_python(part) for field, part in zip(fields, parts, strict=True))
    except (ValidationError, ValueError):
        raise _Unfit(_("Its key cannot be read from the record.")) from None


def _to_python(field: Any, value: Any) -> Any:
    try:
        if isinstance(value, list) and hasattr(field, "base_field"):  # One of PostgreSQL's arrays.
            return [_to_python(field.base_field, item) for item in value]
        converted = None if value is None else field.to_python(value)
        if _same(converted, value):
            return converted
    except (ValidationError, ValueError, TypeError):
        pass
    raise _Unfit(_("Its %s cannot be read from the record.") % field.verbose_name)


def _unrecorded_dependant(table: Table) -> str:
    """The label of a model in CHANGES_EXCLUDE whose rows a deletion from this table reaches."""
    for field in _foreign_keys_to(table):
        other = table_of(field.model)
        is_ours = other.model._meta.app_label in NEVER_RECORDED
        is_reached = field.remote_field.on_delete not in _LEAVE_DEPENDANTS
        if is_reached and not (other.is_recorded or is_ours or is_left_alone(other.label)):
            return str((other.link or field).model._meta.label)
    return ""


_LEAVE_DEPENDANTS = (django_models.DO_NOTHING, django_models.PROTECT)


def _replaced_a_secret(write: Write, added: set[Table]) -> bool:
    """It may have been replaced because it had leaked."""
    table, old, new = write.place.table, write.old, write.new
    if old is None or new is None:
        return new is None and table in added and not table.link and is_secret_model(table.model)
    for field in table.fields:
        if (value := old.get(field.attname)) and value != JSON_NULL:
            if is_secret_field(field) or (field.name == "value" and is_secret_setting(write.row)):
                return True
            is_json = isinstance(value, dict | list)
            if is_json and {*secrets_in(value)} - {"", *secrets_in(new[field.attname])}:
                return True
    return False


def _foreign_keys_to(table: Table) -> list[Any]:
    relations = table.model._meta.get_fields(include_parents=False, include_hidden=True)
    fields = (each.field for each in relations if each.auto_created and not each.concrete)
    return [field for field in fields if isinstance(field, ForeignKey)]


def _pointers_to(table: Table, database: str) -> Iterator[tuple[Table, list[Any], Key, Any]]:
    """Each table that may point at this one's rows: its fields, and the field that they name.

    A generic relation has two, and the key between them is the value of its content type.
    """
    for field in _foreign_keys_to(table):
        model = field.model
        is_loose = field.remote_field.on_delete is django_models.DO_NOTHING
        if (is_loose and not model._meta.managed) or not _is_beside(model, table, database):
            continue
        if field.target_field in table.fields and (
            field.db_constraint or not is_left_alone(model._meta.label)
        ):
            yield table_of(model), [field], (), field.target_field
    for field in table.model._meta.private_fields:
        if hasattr(field, "object_id_field_name") and _is_beside(
            field.related_model, table, database
        ):
            other = table_of(field.related_model)
            names = (field.content_type_field_name, field.object_id_field_name)
            kind, pk = map(other.model._meta.get_field, names)
            types = apps.get_model("contenttypes.ContentType").objects.using(database)
            meta = table.model._meta
            own = types.filter(app_label=meta.app_label, model=meta.model_name).first()
            if own and not is_left_alone(other.label):
                yield table_of(pk.model), [kind, pk], (own.pk,), table.pk_fields[0]


def _is_beside(model: Any, table: Table, database: str) -> bool:
    return router.db_for_write(model) in (database, router.db_for_write(table.model))


def _key_fields(table: Table) -> list[Any]:
    if link := table.link:
        names = (link.m2m_field_name(), link.m2m_reverse_field_name())
        return list(map(table.model._meta.get_field, names))
    return table.pk_fields


def _read(places: Iterable[Place], *, lock: bool = False) -> dict[Place, Values | None]:
    """Locks are taken in one order, so that two restorations cannot deadlock."""
    found: dict[Place, Values | None] = dict.fromkeys(places)
    groups = _by_table(found)
    for database, table in sorted(groups, key=lambda each: (each[0], each[1].label)):
        connection, fields = connections[database], _key_fields(table)
        for_update = " FOR UPDATE" if lock and connection.features.has_select_for_update else ""
        for keys in _batches(sorted((each.key for each in groups[database, table]), key=str)):
            where, params = table.matching(connection, [(fields, keys)])
            order = ", ".join(connection.ops.quote_name(each.column) for each in fields)
            rows: Rows = table.read(connection, (f"{where} ORDER BY {order}{for_update}", params))
            for values in rows.values():
                if (place := Place(database, table, _of(values, fields))) in found:
                    found[place] = values
    return found


def _write(place: Place, present: Values | None, wanted: Values | None) -> None:
    table = place.table
    every: Any = QuerySet(table.model, using=place.database)
    if (written := _written(place, wanted)) is None:
        delete_raw(_row_at(place))
        return
    fields = [each for each in table.fields if each.attname in written]
    if present is not None:
        fields = [f for f in fields if not _same(written[f.attname], present[f.attname])]
    values = {each.attname: to_save(each, written[each.attname]) for each in fields}
    if present is None and table.link:
        every.bulk_create([table.model(**values)])
    elif present is None:
        insert_raw(every, SimpleNamespace(**values), fields)
    elif values:
        _row_at(place).update(**values)


def _row_at(place: Place) -> Any:
    names = (each.attname for each in _key_fields(place.table))
    every: Any = QuerySet(place.table.model, using=place.database)
    return every.filter(**dict(zip(names, place.key, strict=True)))


def _give_up_unique_values(place: Place, present: Values | None, wanted: Values | None) -> None:
    """Only those that are to change, so that writing the row replaces each spare value."""
    if present is None or wanted is None:
        return
    table, constraints = place.table, place.table.model._meta.constraints
    names = {field.name for fields in table.unique_fields[1:] for field in fields}
    names.update(*(each.fields for each in constraints if isinstance(each, UniqueConstraint)))
    # These do not list the fields that they are about.
    is_unknown = any(getattr(each, "expressions", ()) for each in constraints)
    for field in table.fields:
        is_unique = is_unknown or names & {field.name, field.attname}
        if field.generated or not is_unique or _same(present[field.attname], wanted[field.attname]):
            continue
        for spare in _spare_values(place, field):
            with suppress(IntegrityError, DataError), transaction.atomic(place.database):
                _row_at(place).update(**{field.attname: spare})
                break


_ORDERED = (
    django_models.DateField,
    django_models.DecimalField,
    django_models.FloatField,
    django_models.IntegerField,
)


def _spare_values(place: Place, field: Any) -> Iterator[Any]:
    """That no row is likely to have. A foreign key's is not checked until the commit."""
    if field.null:
        yield None
    kind = field
    while kind.is_relation:
        kind = kind.target_field
    if isinstance(kind, django_models.CharField | django_models.TextField):
        yield from (secrets.token_hex(16)[: kind.max_length] for attempt in range(5))
    elif isinstance(kind, django_models.UUIDField):
        yield uuid.uuid4()
    elif isinstance(kind, _ORDERED):
        step: Any = timedelta(days=1) if isinstance(kind, django_models.DateField) else 1
        every: Any = QuerySet(place.table.model, using=place.database)
        ends = every.aggregate(last=Max(field.attname), first=Min(field.attname))
        with suppress(OverflowError):
            yield ends["last"] + step
        with suppress(OverflowError):
            yield ends["first"] - step


def _written(place: Place, values: Values | None) -> Values | None:
    """Without what the database works out by itself."""
    if values is None:
        return None
    fields = _key_fields(place.table) if place.table.link else place.table.fields
    return {each.attname: values[each.attname] for each in fields if not each.generated}


def _differ(one: Values | None, other: Values | None) -> bool:
    if one is None or other is None:
        return one is not other
    return not all(_same(one[name], other[name]) for name in one.keys() & other.keys())


def _same(one: Any, other: Any) -> bool:
    """It tells true from 1, and ignores the order of a JSON object's keys."""
    return one is other or _text(one) == _text(other)


def _text(value: Any) -> str:
    return json.dumps(exact(value), sort_keys=True)


def _of(values: Values, fields: list[Any]) -> Key:
    return tuple(values[each.attname] for each in fields)


def _by_table(places: Iterable[Place]) -> dict[tuple[str, Table], list[Place]]:
    groups = defaultdict(list)
    for place in places:
        groups[place.database, place.table].append(place)
    return groups


def _batches(items: list[Any]) -> Iterator[list[Any]]:
    return (items[start : start + MAX_BATCH] for start in range(0, len(items), MAX_BATCH))
