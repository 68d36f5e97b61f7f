"""What a column or a field shows, as plain JSON data."""

import datetime
import math
from decimal import Decimal
from typing import Any

from django.contrib.admin.utils import lookup_field
from django.core.exceptions import ObjectDoesNotExist
from django.db.models import Manager, Model, QuerySet
from django.db.models.fields.files import FieldFile
from django.utils import timezone
from django.utils.duration import duration_iso_string

from mcp_tools.declarations.django_forms.markup import text_of
from mcp_tools.declarations.instances import rows_of
from mcp_tools.modeladmin.secrets import is_hash, is_secret_model
from mcp_tools.protocol import JSON


def cell(name: Any, row: Model, admin: Any) -> Any:
    """A list's column, or a read-only field."""
    try:
        field, _, value = lookup_field(name, row, admin)
    except ObjectDoesNotExist:
        return None
    if field is not None and field.concrete and isinstance(value, Model):
        return related(field.value_from_object(row), value)  # Its key may be a to_field.
    return plain(value)


def key_for(name: Any, position: int) -> str:
    """A column's key in a result. A column may be a function, and even a lambda."""
    name = name if isinstance(name, str) else getattr(name, "__name__", "<lambda>")
    return f"column_{position}" if name == "<lambda>" else name


def related(key: Any, name: Any) -> JSON:
    return {"id": plain(key), "name": text_of(name)}


def plain(value: Any) -> Any:
    match value:
        case None | bool() | int():
            return value
        case float():
            return value if math.isfinite(value) else str(value)
        case Decimal():
            return f"{value:f}"
        case datetime.datetime() if timezone.is_aware(value):
            return timezone.localtime(value).isoformat()
        case datetime.date() | datetime.time():
            return value.isoformat()
        case datetime.timedelta():
            return duration_iso_string(value)
        case Model():
            return None if is_secret_model(type(value)) else related(value.pk, value)
        case FieldFile():
            return {"name": value.name, "url": _url(value)} if value else None
        case Manager() | QuerySet():
            return [plain(each) for each in rows_of(value.all())]
        case dict():
            return {str(key): plain(each) for key, each in value.items()}
        case list() | tuple():
            return [plain(each) for each in value]
        case bytes() | memoryview():
            return f"{len(value):,} bytes"
    text = text_of(value)
    return None if is_hash(text) else text


def _url(file: FieldFile) -> str | None:
    try:
        return file.url
    except (NotImplementedError, ValueError):  # Its storage serves no files.
        return None
