"""Watching the admin save: which row it was, and that a field left out keeps its value exactly."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from django import forms
from django.contrib.admin.models import LogEntry
from django.core.exceptions import FieldDoesNotExist, ValidationError
from django.db.models import FileField, ManyToManyField, Model, signals
from django.dispatch import Signal


@dataclass(frozen=True)
class Kept:
    """A stored value that the form would alter, by dropping microseconds or stripping text."""

    row: Any
    attribute: str
    stored: Any
    altered: Any

    @classmethod
    def of(cls, bound: Any, posted: Any) -> "Kept | None":
        row, field = bound.form.instance, bound.field
        try:
            column = row._meta.get_field(bound.name)
            if column.is_relation or isinstance(column, FileField):
                return None
            altered = field.clean(bound.initial if field.disabled else posted)
        except (FieldDoesNotExist, ValidationError):
            return None
        stored = column.value_from_object(row)
        return None if altered == stored else cls(row, column.attname, stored, altered)

    def restore(self, row: Any) -> None:
        """Unless the site's own code has given it another value."""
        if row == self.row and getattr(row, self.attribute) == self.altered:
            setattr(row, self.attribute, self.stored)


@dataclass
class Unoffered:
    """Members of a many-to-many that are not among the form's choices, and that it would drop."""

    row: Any
    through: Any
    keys: set[Any]
    is_spared: bool = False

    @classmethod
    def of(cls, bound: Any) -> "Unoffered | None":
        row, field = bound.form.instance, bound.field
        columns = {column.name: column for column in row._meta.many_to_many}
        column: Any = columns.get(bound.name)
        if not isinstance(field, forms.ModelMultipleChoiceField):
            return None
        keys = {each.pk for each in bound.initial or () if isinstance(each, Model)}
        if not keys or not isinstance(column, ManyToManyField) or field.queryset is None:
            return None
        keys -= set(field.queryset.filter(pk__in=keys).values_list("pk", flat=True))
        return cls(row, column.remote_field.through, keys) if keys else None

    def spare(self, instance: Any, action: str, pk_set: set[Any], **kwargs: Any) -> None:
        """Take them out of the first removal, which is the form's, by changing its `pk_set`."""
        if action == "pre_remove" and instance == self.row and not self.is_spared:
            pk_set -= self.keys
            self.is_spared = True


class Saves:
    """What this thread did to one model's rows."""

    def __init__(self, model: Any, kept: list[Kept], unoffered: list[Unoffered]) -> None:
        self._model, self._kept, self._unoffered = model._meta.concrete_model, kept, unoffered
        self._logged: list[Any] = []
        self._saved: list[Any] = []

    @property
    def key(self) -> Any:
        """The key of the row that the admin saved, or None.

        The admin's log entry is trusted first, since a hook may have saved other rows before it.
        """
        keys = self._logged[-1:] or self._saved[:1]
        return self._model._meta.pk.to_python(keys[0]) if keys else None

    @contextmanager
    def watching(self, request: Any) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(_receiving(signals.pre_save, self._before))
            stack.enter_context(_receiving(signals.post_save, self._after))
            for each in self._unoffered:
                stack.enter_context(_receiving(signals.m2m_changed, each.spare, each.through))
            yield

    def _before(self, instance: Any, **kwargs: Any) -> None:
        for kept in self._kept:
            kept.restore(instance)

    def _after(self, instance: Any, **kwargs: Any) -> None:
        if isinstance(instance, self._model):
            self._saved.append(instance.pk)
        elif isinstance(instance, LogEntry) and instance.object_id != "None":
            model = instance.content_type and instance.content_type.model_class()
            if model and model._meta.concrete_model is self._model:
                self._logged.append(instance.object_id)


@contextmanager
def _receiving(signal: Signal, receive: Callable[..., None], sender: Any = None) -> Iterator[None]:
    thread = threading.get_ident()

    def receiver(**kwargs: Any) -> None:
        if threading.get_ident() == thread:
            receive(**kwargs)

    signal.connect(receiver, sender, weak=False)
    _put_first(signal, receiver)
    try:
        yield
    finally:
        signal.disconnect(receiver, sender)


def _put_first(signal: Any, receiver: Callable[..., None]) -> None:
    """Or the site's receivers, such as an audit log's, would see changes that are then undone."""
    with signal.lock:
        signal.receivers = sorted(signal.receivers, key=lambda entry: entry[1] is not receiver)
        signal.sender_receivers_cache.clear()
