"""Searching the audit log, by what a call's row says and by the objects that it changed."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core.exceptions import ValidationError
from django.db.models import Exists, OuterRef, Q, QuerySet, Subquery
from django.utils import timezone
from django.utils.dateparse import parse_datetime, parse_time
from django.utils.translation import gettext_lazy

from mcp_tools import tenants
from mcp_tools.changes.data import find_model, log_labels
from mcp_tools.changes.log import LOST
from mcp_tools.changes.values import MAX_NAME
from mcp_tools.database.search import (
    LongTable,
    among,
    contains,
    json_contains,
    search_form,
    search_terms,
)
from mcp_tools.declarations.registry import DEFAULT_KEY
from mcp_tools.models import CallHistory, ToolCall
from mcp_tools.models.audit import Action, Change
from mcp_tools.secrets.masking import MASK
from mcp_tools.text import storable

_NAMES = ["tool", "username", "token_name", "client"]  # Each leads an index on PostgreSQL.
SEARCHED = [*_NAMES, "reference", "detail"]
FEW = 5_000  # With fewer calls than this, other terms are looked for only among their objects.
MANY = 50_000  # Fewer calls than this are listed by their keys.
MAX_OBJECTS = 500
ALL_CALLS = gettext_lazy("All calls that changed it")  # The link that ends an object's heading.

Visible = Callable[[QuerySet[Change], str], QuerySet[Change]]

_OBJECT = re.compile(r"(\w+\.\w+):(.+)")
_CALL = re.compile(r"(?:(\S+)\s+#|#)?([0-9]{1,18})")  # As in "change_shop_product #412".
_QUOTED_NAME = re.compile(r'([^"“”„]+) ["“„].+["”“](?::.*)?')  # As in Product 12 "Teapot".
_CALL_ID = re.compile(r"[0-9a-f]{32}")
_BATCH_NAMES = ["run_batch", "mcp_run_batch"]  # With these, the index by tool still serves.
_NOTHING = Q(pk__in=[])
_HAS_DETAIL = ~Q(detail="", reference="")  # The condition of an index on PostgreSQL.


def of_tool(label: str) -> Q:
    """Its calls, and the batches that ran it."""
    registry, _, name = label.rpartition(":")
    in_batch = Q(tool__in=_BATCH_NAMES, tools__regex=f"(^| ){re.escape(name)}( |$)")
    return Q(Q(tool=name) | in_batch, registry=registry or DEFAULT_KEY)


def of_model(label: str) -> Q:
    """The calls that changed one of its rows. It may have left the code."""
    own = Q(model__in=_family(label)) if find_model(label) else Q(model__iexact=label)
    return Q(Exists(Change.objects.filter(own, call=OuterRef("pk"))))


def changed_something() -> Q:
    """More than a log, that is."""
    return Q(Exists(Change.objects.filter(call=OuterRef("pk")).exclude(model__in=log_labels())))


def older_than(call: ToolCall) -> Q:
    is_first = Q(started_at__lt=call.started_at) | Q(pk__lt=call.pk)
    return Q(is_first, started_at__lte=call.started_at)


def newer_than(call: ToolCall) -> Q:
    is_last = Q(started_at__gt=call.started_at) | Q(pk__gt=call.pk)
    return Q(is_last, started_at__gte=call.started_at)


def moment_in(text: str) -> datetime | None:
    """A date, a time of today, or both, in the current time zone unless it names its own."""
    try:
        time = parse_time(text) if re.match(r"\d\d?:", text) else None
        today = timezone.localdate() if settings.USE_TZ else datetime.now().date()
        moment = datetime.combine(today, time) if time else parse_datetime(text)
        if moment is None or timezone.is_aware(moment) == settings.USE_TZ:
            return moment
        return timezone.make_aware(moment) if settings.USE_TZ else timezone.make_naive(moment)
    except (ValueError, OverflowError):
        return None


def call_key(text: str) -> int | None:
    """The primary key in a call's number or heading, or that of the call with this call ID."""
    if match := _CALL.fullmatch(text := text.strip()):
        tool, key = match[1], int(match[2])
        # "Product #12" is no call's heading.
        return key if not tool or ToolCall.objects.filter(of_tool(tool), pk=key).exists() else None
    if not _CALL_ID.fullmatch(text := text.lower()):
        return None
    # A call that waited is the one whose ID people have, and only those are indexed.
    waited = CallHistory.objects.filter(key=text).values_list("call", flat=True)
    return (
        waited.first() or ToolCall.objects.filter(call_id=text).values_list("pk", flat=True).last()
    )


def changes_to(label: str, pk: str) -> Q:
    """One object's. Its model may have left the code."""
    if (model := find_model(label)) is None:
        return Q(object_pk=pk, model__iexact=label)
    concrete: Any = model._meta.concrete_model
    with suppress(ValidationError, ValueError):  # Such as a UUID in capitals, or without hyphens.
        parts = pk.split(",", len(concrete._meta.pk_fields) - 1)
        fields = zip(concrete._meta.pk_fields, parts, strict=True)
        pk = ",".join(str(field.to_python(part.strip())) for field, part in fields)
    return Q(object_pk=storable(pk, MAX_NAME), model__in=_family(label))


def may_have_changed(calls: QuerySet[ToolCall], label: str = "") -> QuerySet[ToolCall]:
    """Those that no search can rule out, for an object of this model, or else of any.

    It tells nothing of any one row. So it is safe for any searcher.
    """
    unknown = Q(object_pk="", action=Action.UNLISTED)
    if label:
        unknown |= _of_secret_objects(label)
        unknown &= Q(model__in=["", *_tables_of(label)])
    changes = _changes().filter(unknown)
    lost = ToolCall.objects.filter(_HAS_DETAIL, detail__startswith=LOST).order_by().values("pk")
    return calls.filter(pk__in=lost.union(changes.values("call"), all=True))


def model_in(text: str) -> str:
    """The label in a search's app.Model:PK, or else ""."""
    matches = filter(None, map(_OBJECT.fullmatch, search_terms(text)))
    return next((match[1] for match in matches if find_model(match[1])), "")


def search(
    calls: QuerySet[ToolCall],
    text: str,
    *,
    in_arguments: bool,
    with_details: Q | None = None,
    visible: Visible | None = None,
) -> QuerySet[ToolCall]:
    """Those of `calls` that have every term of `text`, or that it names.

    `with_details` selects the calls whose error text and arguments may be searched.
    visible(changes, name) narrows those that a term matched. For app.Model:PK, the name is "".
    """
    details = with_details or Q()
    table = LongTable(calls, _NAMES)
    candidates: set[int] | None = None  # The calls that the first rare term matches.
    tests: list[Q] = []
    # The longest term is likely the rarest, and leaves few calls for the others to go through.
    for term in sorted(search_terms(text), key=len, reverse=True):
        if (match := _OBJECT.fullmatch(term)) and find_model(match[1]):
            in_row, name = _NOTHING, ""
            changed = _changes().filter(changes_to(*match.groups()))
        else:
            in_row, name = _row_has(term, table, details), term
            if in_arguments:
                in_row |= details & json_contains("arguments", term)
            changed = _changes().filter(_changes_to_named(term, candidates))
        if visible:
            changed = visible(changed, name)
        # A rare term may cost a scan, which the count and the page can then share.
        if candidates is not None or (own := _values(calls.filter(in_row), "pk", FEW)) is None:
            tests.append(in_row | Q(Exists(changed.filter(call=OuterRef("pk")))))
        elif (others := _values(changed, "call", MANY)) is None:
            found = ToolCall.objects.filter(pk__in=own).values("pk")
            tests.append(Q(pk__in=found.union(changed.values("call"), all=True)))
        else:
            keys = {*own, *others}
            tests.append(among("pk", keys))
            candidates = keys if len(others) < FEW else None
    if named := _calls_named_by(text, visible):
        return calls.filter(Q(*tests) | among("pk", named))
    return calls.filter(*tests)


def _calls_named_by(text: str, visible: Visible | None) -> set[int]:
    """Those that the whole text names, as our pages do: by a call's heading, or an object's."""
    text = " ".join(storable(text).split())
    if match := _QUOTED_NAME.fullmatch(text):
        text = f"{match[1]}:"
    text = " ".join(re.sub('["“”„]', " ", text).split())
    keys = {key} if (key := call_key(text)) is not None else set()
    if len(terms := text.split()) == 2 and _CALL_ID.fullmatch(terms[1]):  # A stored call's.
        keys.update(filter(None, [call_key(terms[1])]))
    if (objects := _objects_named_by(text)) is not _NOTHING:
        changed = _changes().filter(objects)
        changed = visible(changed, "") if visible else changed
        keys.update(changed.values_list("call", flat=True))
    return keys


def _objects_named_by(text: str) -> Q:
    """As in "Product 12", "product #12", "Product object (12)" or "Updated Product 12: Teapot"."""
    test, actions = _NOTHING, "|".join(re.escape(str(label)) for label in Action.labels)
    folded, link = text.casefold(), re.escape(f" {ALL_CALLS}")
    for model in apps.get_models():
        meta = model._meta
        for name in {str(meta.verbose_name).casefold(), meta.model_name or "", meta.label_lower}:
            if name in folded:
                own = re.escape(name)
                forms = (
                    rf"(?:(?:{actions}) )?{own} (?:object \((\S+)\)|#?([^\s:]+))",
                    rf"(?:{actions}) {own}:([^\s:]+)",  # As the command has it.
                )
                heading = rf"(?:{'|'.join(forms)})(?: ?:.*|{link})?"
                if match := re.fullmatch(heading, text, re.IGNORECASE):
                    test |= changes_to(meta.label, next(filter(None, match.groups())))
    return test


def _changes() -> QuerySet[Change]:
    """Only a call knows its tenant."""
    every = Change.objects.all()
    return every.filter(call__in=ToolCall.objects.all()) if tenants.shares_tables() else every


def _values(rows: QuerySet[Any], field: str, limit: int) -> list[Any] | None:
    """None if there are `limit` or more."""
    values = list(rows.order_by().values_list(field, flat=True)[:limit])
    return values if len(values) < limit else None


def _changes_to_named(term: str, calls: set[int] | None) -> Q:
    """Those of each object that has this ID or has had this name, also under its other names.

    With the keys of some `calls`, only the objects that those calls changed are looked at.
    """
    text, has_id = search_form(term), Q(object_pk=term.removeprefix("#"))
    has_text = Q(search_text__contains=text)
    is_named = has_text | has_id
    # In the index's order, so that the database can stop at the limit.
    objects = _changes().values_list("object_pk", "model").order_by("object_pk", "model")
    if calls is not None:
        touched = _changes().filter(among("call", calls)).values("object_pk").distinct()
        # The database cannot tell when many calls are of one object, unless it is given the list.
        listed = _values(touched, "object_pk", FEW)
        objects = objects.filter(object_pk__in=touched if listed is None else listed)
    rows = {  # Apart, since an OR would keep the database from looking up the ID.
        row
        for each in (has_text, has_id)
        for row in objects.filter(each).distinct()[: MAX_OBJECTS + 1]
    }
    if len(rows) > MAX_OBJECTS:
        return is_named
    keys = defaultdict(set)
    for pk, label in rows:
        keys[label].add(pk)
    test = _NOTHING
    for label, pks in keys.items():
        secret = {pk for pk in pks if MASK in pk}  # These all look the same.
        test |= Q(model__in=_family(label), object_pk__in=pks - secret)
        test |= Q(is_named, model=label, object_pk__in=secret)
    return test


def _family(label: str) -> list[str]:
    """With multi-table inheritance, one object is recorded under several models."""
    if (model := find_model(label)) is None:
        return [label]
    own: Any = model._meta.concrete_model
    return [m._meta.label for m in apps.get_models() if issubclass(m, own) or issubclass(own, m)]


def _of_secret_objects(label: str) -> Q:
    """Whose keys are masked, so that no search finds them by one."""
    model: Any = find_model(label)
    is_composite = model and model._meta.is_composite_pk
    return Q(object_pk__contains=MASK) if is_composite else Q(object_pk=MASK)


def _tables_of(label: str) -> list[str]:
    """The models whose rows are part of such an object, with those that hold its links."""
    labels = _family(label)
    for model in filter(None, map(find_model, list(labels))):
        meta: Any = model._meta
        labels += [field.remote_field.through._meta.label for field in meta.local_many_to_many]
        labels += [
            field.related_model._meta.label for field in meta.private_fields if field.one_to_many
        ]
    return labels


def _row_has(term: str, table: LongTable, details: Q) -> Q:
    in_detail = details & table.contains("detail", term)
    test = _HAS_DETAIL & (in_detail | table.contains("reference", term))
    for column in _NAMES:
        test |= table.contains(column, term)
    test |= Q(contains("tools", term), tool__in=_BATCH_NAMES)
    # Only a call that waited has an approver, and those are few enough to go through.
    # With a join in place of the subquery, the database may choose to read every call.
    approver = ToolCall.objects.filter(pk=OuterRef("call")).order_by().values("approver")
    approved = CallHistory.objects.alias(approver=Subquery(approver))
    approved = approved.filter(contains("approver", term))
    if keys := list(approved.values_list("call", flat=True)):
        test |= among("pk", keys)
    if ":" in term:
        registry, _, name = term.partition(":")
        test |= table.contains("tool", name) & Q(registry__iexact=registry, tool__istartswith=name)
    return test
