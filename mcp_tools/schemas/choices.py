"""A choice by its label and a related row by its name, for every kind of tool.

A number is an id. Text is an id or a name, and is refused if it could mean two rows. Only the
names that the caller may read are compared or listed.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import islice
from operator import and_, or_
from typing import Any
from uuid import UUID

from django.core.exceptions import ValidationError
from django.db.models import BigIntegerField, CharField, Q, QuerySet
from pydantic_core import from_json

from mcp_tools.protocol.errors import quoted
from mcp_tools.schemas.errors import Misfit

MAX_READ = 20_000  # Names are made in Python, so each row must be loaded to be compared.
MAX_SHOWN = 20
_ACCENTS = re.compile("[\\u0300-\\u036f]")
_OBJECT = re.compile(r'\s*\{\s*"')

Names = Mapping[Any, str]  # By id, or by a choice's value.
# For each model's label, the id that each name stood for. Any other key is under "label:column".
Meanings = dict[str, dict[str, str]]

_meant: ContextVar[Meanings] = ContextVar("meant")


class NoSuchName(Misfit):
    """Nothing has this name, though the site's own code may yet know what it means."""


@contextmanager
def remembering(meanings: Meanings) -> Iterator[None]:
    """In here a name keeps the row that it stood for before, and a new name is added to these."""
    token = _meant.set(meanings)
    try:
        yield
    finally:
        _meant.reset(token)


def choice_for(value: Any, labels: Names) -> Any:
    """A choice's own value, or the value of the one that has this label. Raises Misfit."""
    if str(value) in map(str, labels):
        return value
    for names in (labels, {each: str(each) for each in labels}):  # Or its value in another case.
        if (found := _only(str(value), names)) is not None:
            return found
    raise NoSuchName(offer(str(value), labels))


def offer(text: str, names: Names) -> str:
    """What to send instead: those that have the text in their name, or else any."""
    return f"Choose from: {_listed(_near(text, names) or names)}." if names else ""


@dataclass
class Related:
    """The rows that a relation may be set to."""

    key: Any  # The model field whose values are their ids.
    # The names of those that meet a condition, and whether that is all of them.
    load: Callable[[Q], tuple[Names, bool]]
    exists: Callable[[Any], bool]  # Whether the relation would take this id.
    readable: Callable[[Names], Names] = dict  # Those of the names that the caller may read.
    aliases: Callable[[Q], tuple[Names, bool]] | None = None  # Names that results may also show.

    def id_for(self, value: Any) -> Any:
        """An id is left for the site to check. Raises Misfit."""
        if isinstance(value, str) and _OBJECT.match(value):  # Some clients keep to the schema.
            with suppress(ValueError):
                value = from_json(value)
        if isinstance(value, dict) and value and value.keys() <= {"id", "name"}:
            key, name = value.get("id"), value.get("name")
            if key is None and _is_id_or_name(name):
                return self._named(str(name))
            if _is_id_or_name(key) and (name is None or _is_id_or_name(name)):
                return key if name is None else self._checked(key, str(name))
        if not _is_id_or_name(value):
            raise Misfit("Input should be an id or a name.")
        key = as_key(self.key, value)
        if isinstance(value, int) or isinstance(key, UUID):
            return value
        if key is not None and self.exists(key):
            if rivals := self._rivals(key, value):
                raise Misfit(
                    f"{quoted(value)} is the id of one row and the name of another "
                    f'({_listed(rivals)}). Send {{"id": ...}} or {{"name": ...}}.'
                )
            return key
        try:
            return self._named(value)
        except NoSuchName:
            if isinstance(key, int):
                return key
            raise

    def _named(self, name: str) -> Any:
        label = self.key.model._meta.label + ("" if self.key.primary_key else f":{self.key.name}")
        meant = _meant.get({}).setdefault(label, {})
        if name in meant:
            return self.key.to_python(meant[name])
        names, is_complete = self._candidates(name)
        if is_complete and (key := _only(name, self.readable(_exact(name, names)))) is not None:
            meant[name] = str(key)
            return key
        if near := self._to_list(_near(name, names)):
            raise NoSuchName(f"Send the id of the one that you mean: {_listed(near)}.")
        if not self._all[1]:  # To list these would tell what their other columns hold.
            raise NoSuchName("There are too many rows to find this one by name. Send its id.")
        others = offer(name, self._to_list(names)) or "Send an id."
        raise NoSuchName(f"No choice that you can see is named {quoted(name)}. {others}")

    def _to_list(self, names: Names) -> Names:
        """Enough readable ones for a message. Asking about a row may cost a request."""
        found: dict[Any, str] = {}
        rest, size = iter(names.items()), 2 * MAX_SHOWN
        while len(found) <= MAX_SHOWN and (batch := dict(islice(rest, size))):
            found.update(self.readable(batch))
            size *= 10
        return found

    def _checked(self, given: Any, name: str) -> Any:
        """As results show a relation. Its name may have been edited, and its id left."""
        if (key := as_key(self.key, given)) is None:
            return given
        condition = Q((self.key.name, key))
        own = self.readable(self.load(condition)[0])
        if own and self.aliases and _exact(name, self.aliases(condition)[0]):
            return given
        if not _exact(name, own) and (found := {**own, **self._rivals(key, name)}):
            raise Misfit(
                f"The id {key} is not named {quoted(name)} ({_listed(found)}). "
                "Send only the id, or only the name."
            )
        if not own and not self.aliases:  # No result showed this name, so it cannot be ignored.
            raise Misfit(
                f"No row that you can see has the id {key} and that name. Send only the id."
            )
        return given

    def _rivals(self, key: Any, name: str) -> Names:
        exact = _exact(name, self._candidates(name)[0])
        return self.readable({other: each for other, each in exact.items() if other != key})

    @cached_property
    def _all(self) -> tuple[Names, bool]:
        return self.load(Q())

    def _candidates(self, name: str) -> tuple[Names, bool]:
        """Rows that may have the name, and whether no other can.

        In a table too large to read, those are the rows with the name's words in their columns.
        """
        if self._all[1]:
            return self._all
        columns = ["pk", *_text_columns(self.key.model)]

        def in_a_column(lookup: str, text: str) -> Q:
            forms = dict.fromkeys(unicodedata.normalize(form, text) for form in ("NFC", "NFD"))
            tests = ((f"{column}__{lookup}", each) for column in columns for each in forms)
            return Q(*tests, _connector=Q.OR)

        words = filter(None, (word.strip(",.:;()#") for word in name.split()[:10]))
        if not (tests := [in_a_column("icontains", word) for word in words]):
            return {}, False
        near: Names = {}
        # Its words may be in too many rows, and some of them may come from no column.
        whole = in_a_column("iexact", " ".join(name.split()))
        for condition in (reduce(and_, tests), whole, reduce(or_, tests)):
            names, is_complete = self.load(condition)
            if is_complete and _exact(name, names):
                return names, True
            near = near or _near(name, names)
        return near, False


def as_key(field: Any, value: Any) -> Any:
    """The value as that column holds it, or None if no row could have it."""
    with suppress(ValidationError, TypeError, ValueError, OverflowError, AttributeError):
        key = field.to_python(value)
        if not isinstance(key, int) or abs(key) <= BigIntegerField.MAX_BIGINT:
            return key
    return None


def names_of(
    rows: QuerySet[Any], key: Any, name_of: Callable[[Any], str], condition: Q
) -> tuple[Names, bool]:
    """A Related's `load`. A table that is too large is read only in part, under a condition."""
    rows = rows.filter(condition).prefetch_related(*followed_by_str(rows.model))
    is_complete = not rows[MAX_READ:].exists()
    if not (rows.ordered or rows.query.distinct_fields):
        rows = rows.order_by("pk")  # Or the same refusal could list different choices each time.
    found = rows[:MAX_READ].iterator(1_000) if is_complete or condition else ()
    return {getattr(row, key.attname): name_of(row) for row in found}, is_complete


def followed_by_str(model: Any, depth: int = 2) -> Iterator[str]:
    """The paths of the foreign keys that a model's __str__() is seen to follow."""
    used = getattr(getattr(model.__str__, "__code__", None), "co_names", ())
    for field in model._meta.fields if depth else ():
        if field.is_relation and field.name in used:
            yield field.name
            for path in followed_by_str(field.related_model, depth - 1):
                yield f"{field.name}__{path}"


def _text_columns(model: Any) -> Iterator[str]:
    for path in ("", *followed_by_str(model)):
        steps, owner = path.split("__") if path else [], model
        for step in steps:
            owner = owner._meta.get_field(step).related_model
        for field in owner._meta.fields:
            if isinstance(field, CharField):
                yield "__".join([*steps, field.name])


def _is_id_or_name(value: Any) -> bool:
    return isinstance(value, int | str) and not isinstance(value, bool) and "\0" not in str(value)


def _only(name: str, names: Names) -> Any:
    """The id that has this name, or None. Raises Misfit if several have it."""
    found = _exact(name, names)
    if len(found) > 1:
        raise Misfit(
            f"More than one is named {quoted(name)}. Send the id of one: {_listed(found)}."
        )
    return next(iter(found), None)


def _words(name: str) -> list[str]:
    return unicodedata.normalize("NFC", name.casefold()).split()


def _exact(name: str, names: Names) -> Names:
    wanted = _words(name)
    return {key: each for key, each in names.items() if _words(each) == wanted}


def _near(name: str, names: Names) -> Names:
    """Those with each of the words in their name or a text value, whatever its accents."""
    wanted = _plain(name).split()
    texts = {
        key: _plain(f"{key} {each}" if isinstance(key, str) else each)
        for key, each in names.items()
    }
    near = {key: names[key] for key, text in texts.items() if all(w in text for w in wanted)}
    return {**_exact(name, near), **near}


def _plain(text: str) -> str:
    return _ACCENTS.sub("", unicodedata.normalize("NFKD", text.casefold()))


def _listed(names: Names) -> str:
    shown = [f"{key} = {name}" for key, name in islice(names.items(), MAX_SHOWN)]
    if len(names) > MAX_SHOWN:
        shown.append("and more, which part of a name will find")
    return "; ".join(shown)
