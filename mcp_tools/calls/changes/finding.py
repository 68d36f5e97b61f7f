"""Searching the audit log, by what a call's row says and by the objects that it changed."""

import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from django.apps import apps
from django.core.exceptions import ValidationError
from django.db import connections
from django.db.models import Exists, OuterRef, Q, QuerySet

from mcp_tools.calls.changes.data import find_model
from mcp_tools.calls.secret_text import MASK
from mcp_tools.declarations.registry import DEFAULT_KEY
from mcp_tools.models import ToolCall
from mcp_tools.models.changes import Change
from mcp_tools.models.search import any_contains, json_contains, search_form, search_terms

SEARCHED = ["tool", "username", "token_name", "client", "reference", "detail"]
FEW = 500
MAX_CHANGES = 5_000

_OBJECT = re.compile(r"(\w+\.\w+):(.+)")
_REFERENCE = re.compile(r"[0-9a-fA-F]{1,12}")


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
    return Q(object_pk=pk, model__in=_family(label))


def search(
    calls: QuerySet[ToolCall], text: str, *, labels: Collection[str] | None, in_arguments: bool
) -> QuerySet[ToolCall]:
    """Objects are searched only among the models with these labels, or all if that is None."""
    changes = Change.objects.all() if labels is None else Change.objects.filter(model__in=labels)
    # The longest term is likely the rarest, and leaves few calls for the others to go through.
    for term in sorted(search_terms(text), key=len, reverse=True):
        if (match := _OBJECT.fullmatch(term)) and find_model(match[1]):
            calls = calls.filter(pk__in=changes.filter(changes_to(*match.groups())).values("call"))
            continue
        changed = changes.filter(_changes_to_named(term))
        test = _row_has(term, calls.db)
        if in_arguments:
            test |= json_contains("arguments", term)
        # A rare term costs a scan of the whole log, which the count and the page can then share.
        keys = list(calls.filter(test).order_by().values_list("pk", flat=True)[:FEW])
        if len(keys) < FEW:
            own = ToolCall.objects.filter(pk__in=keys).values("pk")
            calls = calls.filter(pk__in=own.union(changed.values("call"), all=True))
        else:
            calls = calls.filter(test | Exists(changed.filter(call=OuterRef("pk"))))
    return calls


def _changes_to_named(term: str) -> Q:
    """Those of each object that has this ID or has had this name, also under its other names."""
    is_named = Q(search_text__contains=search_form(term)) | Q(object_pk=term.removeprefix("#"))
    rows = Change.objects.filter(is_named).values_list("model", "object_pk")[:MAX_CHANGES]
    if len(rows) == MAX_CHANGES or len(set(rows)) > FEW:
        return is_named
    keys = defaultdict(set)
    for label, pk in rows:
        keys[label].add(pk)
    test = Q(pk__in=[])
    for label, pks in keys.items():
        test |= Q(model__in=_family(label), object_pk__in=pks - {MASK})
        if MASK in pks:  # Secret keys all look the same.
            test |= Q(is_named, model=label, object_pk=MASK)
    return test


def _family(label: str) -> list[str]:
    """With multi-table inheritance, one object is recorded under several models."""
    if (model := find_model(label)) is None:
        return [label]
    own: Any = model._meta.concrete_model
    return [m._meta.label for m in apps.get_models() if issubclass(m, own) or issubclass(own, m)]


def _row_has(term: str, database: str) -> Q:
    # Only a term that could be part of an error reference is worth the look at that column.
    fields = [f for f in SEARCHED if f != "reference" or _REFERENCE.fullmatch(term)]
    test = any_contains(fields, term, connections[database])
    if ":" in term:
        registry, _, name = term.partition(":")
        test |= Q(registry__iexact=registry, tool__istartswith=name)
    return test
