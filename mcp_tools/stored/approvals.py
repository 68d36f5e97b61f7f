"""Reviewing, approving and rejecting a call, which someone other than its caller does."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import islice
from typing import Any

from django.conf import settings
from django.contrib.auth import get_permission_codename
from django.core import signing
from django.core.exceptions import PermissionDenied
from django.db import router, transaction
from django.db.models import QuerySet
from django.http import Http404
from django.urls import get_resolver
from django.utils import timezone

from mcp_tools import tenants
from mcp_tools.calls.catalog import Catalog
from mcp_tools.calls.disclosure import Disclosure
from mcp_tools.calls.rehearsal import Rehearsal
from mcp_tools.calls.state import in_handler
from mcp_tools.changes.comparing import edits_since, new_dependants
from mcp_tools.changes.data import RowChange, find_model, model_name
from mcp_tools.changes.visibility import Viewer, hidden_subjects, masked
from mcp_tools.database.rows import digest, primary
from mcp_tools.declarations.registry import Registry, by_key
from mcp_tools.models import StoredCall
from mcp_tools.models.audit import Action, Outcome
from mcp_tools.models.stored import Status
from mcp_tools.protocol import JSON, numbers
from mcp_tools.signals import approval_requested
from mcp_tools.site.passes import SitePass
from mcp_tools.site.requests import SiteRequest, make_request
from mcp_tools.stored import lifecycle, recovery
from mcp_tools.text import storable

MAX_REASON_LENGTH = 1_000
BATCH_SIZE = 25  # Calls in memory at once. Each may have thousands of rows.


class CannotDecide(PermissionDenied):
    """The message says why, to the person who tried."""


class Review:
    """What a call would do. Its rows are exact until they have been through mask()."""

    def __init__(self, call: StoredCall) -> None:
        self.call, self.rehearsal = call, rehearsal_of(call)
        self.rows = self.rehearsal.changes["rows"] if self.rehearsal else rows_of(call)
        self.edits: list[RowChange] = []  # From the values that it was asked on to the present.

    @classmethod
    def of(cls, *calls: StoredCall) -> list["Review"]:
        """With the edits that have made each stale, which are read for all of them together."""
        made = {call.pk: cls(call) for call in calls}
        waiting = [each for each in made.values() if each.call.status == Status.AWAITING_APPROVAL]
        rows: list[RowChange] = [
            {**row, "keywords": each.call.pk}
            for each in waiting
            for row in (*each.rows, *(each.rehearsal.links if each.rehearsal else ()))
        ]
        for edit in edits_since(rows):
            made[edit["keywords"]].edits.append({**edit, "keywords": ""})
        for each in waiting:
            each.edits += [] if each.rehearsal else new_dependants(each.rows)
        return list(made.values())

    @property
    def has_lost_its_aim(self) -> bool:
        """Whether a row that its arguments name has been deleted."""
        gone = {(row["model"], row["pk"]) for row in self.edits if row["action"] == Action.DELETED}
        aimed = (row for row in self.rows if row["action"] == Action.UPDATED)
        return not self.rehearsal and any((row["model"], row["pk"]) in gone for row in aimed)

    def mask(self, rows: list[RowChange]) -> list[RowChange]:
        every = [*self.rows, *self.edits]
        return masked(rows, every, scrub=self._disclosure.scrub, declared_only=True)

    @property
    def mail(self) -> list[JSON]:
        """Masked as a row's text is, with no field of its own to say that it is secret."""
        messages = self.rehearsal.mail if self.rehearsal else []
        rows = self.mask([_as_row(message) for message in messages]) if messages else []
        return [{each["name"]: each["new"] for each in row["fields"]} for row in rows]

    @cached_property
    def _disclosure(self) -> Disclosure:
        call, registry = self.call, registry_of(self.call)
        arguments = numbers.decode(call.arguments.encode() or b"{}")
        if registry is None or (tool := registry.find_tool(call.tool)) is None:
            return Disclosure(arguments, {"format": "password"})  # Nothing says which are secret.
        return Disclosure.of(Catalog({}).entry_for(registry, tool, arguments), arguments)


def registry_of(call: StoredCall) -> Registry | None:
    if getattr(settings, "ROOT_URLCONF", None):
        _ = get_resolver().url_patterns  # A registry may be made there.
    return by_key.get(call.registry)


def rehearsal_of(call: StoredCall) -> Rehearsal | None:
    return Rehearsal.load(json.loads(call.rehearsal)) if call.rehearsal else None


def rows_of(call: StoredCall) -> list[RowChange]:
    """Those that it changed in a rehearsal, or else those that it is aimed at. None is masked."""
    if rehearsal := rehearsal_of(call):
        return rehearsal.changes["rows"]
    rows: list[RowChange] = json.loads(call.expected or "[]")
    return rows


def pending() -> QuerySet[StoredCall]:
    calls: QuerySet[StoredCall] = primary(StoredCall).filter(status=Status.AWAITING_APPROVAL)
    return calls.filter(expires_at__gt=timezone.now()).order_by("created_at")


def unhidden(calls: Iterable[StoredCall], viewer: Viewer) -> Iterator[StoredCall]:
    """Those that have no row which is hidden from this person."""
    remaining = iter(calls)
    while batch := list(islice(remaining, BATCH_SIZE)):
        views = viewer.see(*map(rows_of, batch), window=slice(0), rehearsed=True)
        pairs = zip(batch, views, strict=True)
        yield from (call for call, seen in pairs if not hidden_subjects(seen))


def obstacle(call: StoredCall, user: Any, request: Any = None) -> str:
    """Why this user may not decide this call, or "" if they may. `request` is their browser's."""
    if call.user_id is not None and call.user_id == user.pk:
        return "Nobody may approve or reject their own call."
    if not (user.is_active and user.has_perms(call.permissions)):
        return f"Deciding this call needs the permission {' and '.join(call.permissions)}."
    if not rows_of(call):
        return ""

    def hidden(request: Any) -> list[str]:
        (seen,) = Viewer(request).see(rows_of(call), window=slice(0), rehearsed=True)
        return hidden_subjects(seen)

    try:
        labels = hidden(request) if request else _in_site(call, user, hidden)
    except (PermissionDenied, Http404) as refusal:
        return str(refusal)
    return _describe_hidden(labels, user) if labels else ""


def lacking(user: Any, labels: Iterable[str]) -> list[str]:
    """The permissions that this user would need to view these models."""
    missing = []
    for meta in (model._meta for model in map(find_model, labels) if model):
        view, change = (
            f"{meta.app_label}.{get_permission_codename(each, meta)}" for each in ("view", "change")
        )
        missing += [] if user.has_perm(view) or user.has_perm(change) else [view]
    return sorted(missing)


def approve(
    call_id: str, user: Any, version: int | None = None, *, request: Any = None
) -> StoredCall:
    """`version` is that of the call as the user saw it. Raises CannotDecide."""
    call = _decidable(call_id, user, version, request)
    approver = _name_of(user)
    seal = _signer().sign(_terms(call, approver))
    if not lifecycle.move(call, Status.QUEUED, approver=approver, seal=seal, message=""):
        raise CannotDecide("Someone else has just decided or cancelled this call.")
    return call


def reject(
    call_id: str, user: Any, reason: str = "", version: int | None = None, *, request: Any = None
) -> StoredCall:
    """Raises CannotDecide."""
    call = _decidable(call_id, user, version, request)
    if len(reason := reason.strip()) > MAX_REASON_LENGTH:
        raise CannotDecide(f"A reason may have at most {MAX_REASON_LENGTH:,} characters.")
    approver = _name_of(user)
    message = f"{approver} rejected the call. {lifecycle.effect_of_ending(call)}"
    if reason:
        message += f" The reason given: {reason}"
    if not lifecycle.end(call, Status.REJECTED, Outcome.DENIED, message, approver=approver):
        raise CannotDecide("Someone else has just decided or cancelled this call.")
    return call


def is_approved(call: StoredCall, permission: str) -> bool:
    """By a signature, so that a tool which can write to the table still cannot approve."""
    try:
        signed = _signer().unsign(call.seal)
    except signing.BadSignature:
        return False
    return call.permission == permission and signed == _terms(call, call.approver)


def announce(call: StoredCall) -> None:
    send = partial(approval_requested.send_robust, StoredCall, call=call)
    transaction.on_commit(send, router.db_for_write(StoredCall))


def _decidable(call_id: str, user: Any, version: int | None, request: Any) -> StoredCall:
    if in_handler.get():
        raise CannotDecide("No tool may approve or reject a call. A person has to.")
    if (call := recovery.find(call_id)) is None:
        raise CannotDecide(f"There is no call with the id {call_id!r}.")
    if call.status != Status.AWAITING_APPROVAL:
        decided = f", and was decided by {call.approver}" if call.approver else ""
        status = call.get_status_display().lower()
        raise CannotDecide(f"This call is not awaiting approval. It is {status}{decided}.")
    if reason := obstacle(call, user, request):
        raise CannotDecide(reason)
    if version not in (None, call.version):
        raise CannotDecide("This call has changed since it was shown. Look at it again.")
    return call


def _describe_hidden(labels: list[str], user: Any) -> str:
    kinds = ", ".join(model_name(label, 2) for label in labels)
    text = (
        f"This call concerns rows that the site hides from you ({kinds}), so you may not decide it."
    )
    missing = lacking(user, labels)
    return f"{text} You lack {', '.join(missing)}." if missing else text


def _in_site(call: StoredCall, user: Any, work: Callable[[Any], list[str]]) -> list[str]:
    """As this user, at the address that was called, which may be what picks the tenant."""
    request, called = make_request(user), json.loads(call.caller or "{}").get("environ", {})
    request.META["HTTP_HOST"] = called.get("HTTP_HOST", request.META["HTTP_HOST"])
    request.path_info = request.path = called.get("PATH_INFO", "/").encode("latin-1").decode()
    (own := SiteRequest(request)).sign_in(user, None)
    return SitePass(own, lambda site_pass: work(site_pass.request)).run()


def _as_row(message: JSON) -> RowChange:
    return RowChange(
        database="",
        model="",
        pk="",
        name="",
        keywords="",
        action="",
        fields=[{"name": name, "new": value} for name, value in message.items()],
    )


def _name_of(user: Any) -> str:
    return storable(str(user.get_username()), 255)


def _terms(call: StoredCall, approver: str) -> str:
    what = [call.registry, call.tool, call.arguments, call.review, call.rehearsal]
    what += [call.expected] if call.expected else []
    what += [tenants.current()] if call.tenant else []
    return digest(json.dumps([call.pk, *what, call.caller, call.permission, approver]))


def _signer() -> signing.Signer:
    return signing.Signer(salt="mcp_tools.approval")
