"""Watching the admin save: which row it was, and that a field left out keeps its value exactly."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from django.contrib.admin.models import LogEntry
from django.core.exceptions import FieldDoesNotExist, ValidationError
from django.db.models import FileField, signals
from django.dispatch import Signal


@dataclass(frozen=True)
class Kept:
    """A value that a form alters in passing, as it drops microseconds and strips text."""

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


class Saves:
    """What this thread did to one model's rows."""

    def __init__(self, model: Any, kept: list[Kept] | None = None) -> None:
        self._model, self._kept = model._meta.concrete_model, kept or []
        self._logged: list[Any] = []
        self._saved: list[Any] = []

    @property
    def key(self) -> Any:
        """Of the row that the admin saved, or None. A hook may have saved others first."""
        keys = self._logged[-1:] or self._saved[:1]
        return self._model._meta.pk.to_python(keys[0]) if keys else None

    @contextmanager
    def watching(self, request: Any) -> Iterator[None]:
        with _receiving(signals.pre_save, self._before), _receiving(signals.post_save, self._after):
            yield

    def _before(self, row: Any) -> None:
        for kept in self._kept:
            kept.restore(row)

    def _after(self, row: Any) -> None:
        if isinstance(row, self._model):
            self._saved.append(row.pk)
        elif isinstance(row, LogEntry) and row.content_type and row.object_id != "None":
            model = row.content_type.model_class()
            if model is not None and model._meta.concrete_model is self._model:
                self._logged.append(row.object_id)


@contextmanager
def _receiving(signal: Signal, receive: Callable[[Any], None]) -> Iterator[None]:
    thread = threading.get_ident()

    def receiver(instance: Any, **kwargs: Any) -> None:
        if threading.get_ident() == thread:
            receive(instance)

    signal.connect(receiver, weak=False)
    try:
        yield
    finally:
        signal.disconnect(receiver)
