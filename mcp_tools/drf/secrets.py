"""Secrets in a view's query and body: none is searched or sorted by, and no mask is stored."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from django.core.files import File
from django.db.models import F, QuerySet
from django.db.models.expressions import Col
from django.db.models.sql import Query
from django.http import QueryDict
from rest_framework.exceptions import ValidationError
from rest_framework.fields import empty

from mcp_tools.calls import effects
from mcp_tools.schemas.errors import refuse
from mcp_tools.secrets.masking import MASK, unmasked
from mcp_tools.secrets.policy import (
    is_secret_field,
    is_secret_key,
    is_secret_model,
    is_secret_path,
)

NO_COLUMN = "A secret cannot be searched, filtered or sorted by."


def filter_without_secrets(view: Any, queryset: Any, apply: Callable[[Any], Any]) -> Any:
    """What `apply` makes of the rows. Which of them match would spell out a secret."""
    request = view.request._request
    if not request.GET or not isinstance(queryset, QuerySet):
        return apply(queryset)
    fields = getattr(view, "search_fields", None) or ()
    if searched := [name for name in fields if not is_secret_path(queryset.model, name)]:
        view.search_fields = searched
    filtered = apply(queryset)
    if used := _secrets_in(filtered):
        query, request.GET = request.GET, QueryDict()
        with suppress(Exception):  # What the view uses whatever the arguments are tells nothing.
            used -= _secrets_in(apply(queryset))
        request.GET = query
    if used:
        raise ValidationError(NO_COLUMN)
    return filtered


def _secrets_in(rows: Any) -> Counter[Any]:
    if not isinstance(rows, QuerySet):
        return Counter()
    query = rows.query
    terms = [F(term.lstrip("-")) if isinstance(term, str) else term for term in query.order_by]
    return Counter(each for node in (query.where, *terms) for each in _secrets_below(node, query))


def _secrets_below(node: Any, query: Any) -> Iterator[Any]:
    if isinstance(node, Query):
        yield from _secrets_below(node.where, node)
    elif isinstance(node, F):
        if is_secret_path(query.model, name := str(node.name)):  # type: ignore[attr-defined]
            yield name
        yield from _secrets_below(query.annotations.get(name), query)
    elif isinstance(node, Col):
        if is_secret_field(node.target) or is_secret_model(node.target.model):
            yield node.target
    elif hasattr(node, "get_source_expressions"):
        if is_secret_key(key := str(getattr(node, "key_name", ""))):  # A key inside JSON.
            yield key
        for child in node.get_source_expressions():
            yield from _secrets_below(child, query)


def refuse_masks(body: Any) -> None:
    """For a body that replaces no row's values."""
    for name, value in body.items() if isinstance(body, dict) else [("data", body)]:
        _restored(name, value, None)


class KeptSecrets:
    """The body of a PUT or a PATCH, with the row's own values wherever it repeats a mask."""

    def __init__(self, view: Any, row: Any, body: dict[str, Any]) -> None:
        """Raises InvalidArguments for a mask that stands for nothing."""
        self._view, self._row = view, row
        self._is_generic = hasattr(view, "get_serializer")
        stored, self.body = self._shown(), {}
        # Where it can be, a secret is left out: a serializer may hash whatever it is given.
        may_omit = view.request.method == "PATCH" or (self._is_generic and row is not None)
        self._omitted = [name for name in body if body[name] == MASK and may_omit]
        self._restored: set[str] = set()
        for name in (name for name in body if name not in self._omitted):
            self.body[name] = value = _restored(name, body[name], stored.get(name))
            self._restored |= {*_texts_in(value)} - {*_texts_in(body[name])}
        self._sources = self._omitted
        if self._is_generic:
            fields = view.get_serializer(row).fields if row is not None else {}
            self._sources = [fields[name].source for name in self._omitted if name in fields]
            self._get_serializer, view.get_serializer = view.get_serializer, self._serializer
        self._before = self._omitted_values()
        effects.hold()

    def check(self) -> None:
        """The view's own code may have cleared what was left out, or hashed what was put back."""
        if self._row is None:
            return
        self._row.refresh_from_db()
        is_lost = self._restored and not self._restored <= {*_texts_in(self._shown())}
        if is_lost or self._omitted_values() != self._before:
            raise refuse([f"This API would not keep the value that {MASK} stands for."])

    def _serializer(self, *args: Any, **kwargs: Any) -> Any:
        serializer = self._get_serializer(*args, **kwargs)
        fields = getattr(serializer, "fields", {}) if hasattr(serializer, "initial_data") else {}
        for name in fields.keys() & self._omitted:
            fields[name].required, fields[name].default = False, empty
        return serializer

    def _shown(self) -> Any:
        if self._row is None:
            return {}
        if self._is_generic:
            return self._view.get_serializer(self._row).data
        return {each.name: each.value_from_object(self._row) for each in self._row._meta.fields}

    def _omitted_values(self) -> list[Any]:
        columns = self._row._meta.fields if self._row is not None else ()
        return [each.value_from_object(self._row) for each in columns if each.name in self._sources]


def _restored(name: str, sent: Any, stored: Any) -> Any:
    try:
        return unmasked(sent, stored)
    except ValueError as error:
        raise refuse([f"{name}: {error}"]) from None


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)
    elif not isinstance(value, File):
        yield str(value)
