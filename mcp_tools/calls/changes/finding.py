"""Searching the audit log, by what a call's row says and by the objects that it changed."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from django.apps import apps
from django.core.exceptions import ValidationError
from django.db import connections
from django.db.models import F, Func, IntegerField, Q, QuerySet
from django.db.models.functions import Collate
from django.db.models.lookups import GreaterThanOrEqual, IContains

from mcp_tools.calls.changes.data import find_model
from mcp_tools.declarations.registry import DEFAULT_KEY
from mcp_tools.models import ToolCall
from mcp_tools.models.changes import Change
from mcp_tools.models.search import contains, json_contains, search_terms

SEARCHED = ["tool", "username", "token_name", "client", "reference", "detail"]
FEW = 500

_OBJECT = re.compile(r"(\w+\.\w+):(.+)")


def of_tool(label: str) -> Q:
    registry, _, name = label.rpartition(":")
    return Q(registry=registry or DEFAULT_KEY, tool=name)


def changes_to(label: str, pk: str) -> Q:
    """One object's. Its model may have left the code."""
    if (model := find_model(label)) is None:
        return Q(object_pk=pk, model__iexact=label)
    concrete: Any = model._meta.concrete_model
    with suppress(ValidationError, ValueError):  # Such as a UUID in capitals, or without hyphens.
        parts = pk.split(",", len(concrete._meta.pk_fields) - 1)
        fields = zip(concrete._meta.pk_fields, parts, strict=True)
        pk = ",".join(str(field.to_python(part.strip())) for field, part in fields)
    # With multi-table inheritance, it is one object under several names.
    family = [m for m in apps.get_models() if issubclass(m, concrete) or issubclass(concrete, m)]
    return Q(object_pk=pk, model__in=[each._meta.label for each in family])


def search(
    calls: QuerySet[ToolCall], text: str, *, labels: Collection[str] | None, in_arguments: bool
) -> QuerySet[ToolCall]:
    """Objects are searched only among the models with these labels, or all if that is None."""
    changes = Change.objects.all() if labels is None else Change.objects.filter(model__in=labels)
    terms = search_terms(text)
    for term in terms:
        if (match := _OBJECT.fullmatch(term)) and find_model(match[1]):
            calls = calls.filter(pk__in=changes.filter(changes_to(*match.groups())).values("call"))
            continue
        found = changes.filter(
            _has(changes, "keywords", term) | Q(object_pk=term.removeprefix("#"))
        )
        test = Q(*(_has(calls, field, term) for field in SEARCHED), _connector=Q.OR)
        test |= Q(pk__in=_few_or_all(found, "call"))
        if ":" in term:
            registry, _, name = term.partition(":")
            test |= Q(registry__iexact=registry, tool__istartswith=name)
        if in_arguments:
            test |= json_contains("arguments", term)
        calls = calls.filter(test)
    if terms and isinstance(keys := _few_or_all(calls, "pk"), list):
        return calls.filter(pk__in=keys)
    return calls


def _few_or_all(rows: QuerySet[Any], field: str) -> Any:
    """A rare term costs a scan of the whole table, which the count and the page can then share."""
    values = rows.order_by().values_list(field, flat=True)
    first = list(values[:FEW])
    return first if len(first) < FEW else values


def _has(rows: QuerySet[Any], field: str, term: str) -> Q:
    """As contains(). PostgreSQL would take seconds to fold a million rows by a language's rules."""
    if connections[rows.db].vendor != "postgresql" or not term.isascii():
        return contains(field, term)
    size = Func(F(field), function="OCTET_LENGTH", output_field=IntegerField())
    return Q(GreaterThanOrEqual(size, len(term)), IContains(Collate(F(field), "C"), term))
