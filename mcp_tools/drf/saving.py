"""Saving a row of a registered model under the model's own rules, which DRF does not run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from django.core.exceptions import ValidationError
from django.core.files.uploadedfile import UploadedFile
from django.db import IntegrityError, models, router, transaction
from rest_framework import exceptions, serializers

from mcp_tools.calls.effects import on_discard


@contextmanager
def saving(serializer: Any, defaults: Mapping[str, Any]) -> Iterator[Any]:
    """Gives the saved row. Whatever rolls the write back, now or later, deletes its uploads."""
    model, values = serializer.Meta.model, {**serializer.validated_data, **defaults}
    row = model() if serializer.instance is None else serializer.instance
    uploaded = [
        column.name
        for column in model._meta.concrete_fields
        if isinstance(column, models.FileField)
        and isinstance(values.get(column.name), UploadedFile)
    ]
    many = {column.name for column in model._meta.many_to_many}
    for name in values.keys() - many:
        setattr(row, name, values[name])
    for column in _clean(row, serializer, defaults):
        values.pop(column.attname, None)
        values[column.name] = getattr(row, column.name)
    # Saving gives these very objects their stored names, even if it then fails.
    files = {name: getattr(row, name) for name in uploaded}
    database = router.db_for_write(model, instance=row)
    discard = partial(_discard, files, models.QuerySet(model, using=database))
    try:
        with transaction.atomic(database):
            yield serializer.save(**values | files)
    except BaseException as error:
        discard()
        if isinstance(error, IntegrityError):  # From a constraint on a field that is not listed.
            raise exceptions.ValidationError("Those values clash with a row or a rule.") from None
        raise
    on_discard(discard)


def _discard(files: Mapping[str, Any], rows: models.QuerySet[Any]) -> None:
    """Delete the stored files that no row has. Some storages write over one of the same name."""
    for column, file in files.items():
        if file and file._committed and not rows.filter(**{column: file.name}).exists():
            file.storage.delete(file.name)


def _clean(row: Any, serializer: Any, defaults: Mapping[str, Any]) -> list[Any]:
    """Validate as a ModelForm does. Returns the columns that clean() changed."""
    columns = [column for column in row._meta.concrete_fields if not column.generated]
    before = [getattr(row, column.attname) for column in columns]
    # The others may get their values only in save(). The database checks those.
    writable = {name for name, field in serializer.fields.items() if not field.read_only}
    others = {column.name for column in row._meta.fields} - writable
    try:
        row.clean()
        row.validate_unique(exclude=others)
        row.validate_constraints(exclude=others - defaults.keys())
    except ValidationError as error:
        raise exceptions.ValidationError(serializers.as_serializer_error(error)) from None
    return [
        column
        for column, value in zip(columns, before, strict=True)
        if getattr(row, column.attname) is not value
    ]
