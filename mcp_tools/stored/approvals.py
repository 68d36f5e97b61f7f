"""Approving and rejecting a call, which someone other than its caller does."""

import json
from functools import partial
from typing import Any

from django.core import signing
from django.core.exceptions import PermissionDenied
from django.db import router, transaction
from django.db.models import QuerySet
from django.utils import timezone

from mcp_tools.calls.handlers import in_handler
from mcp_tools.models import StoredCall
from mcp_tools.models.audit import Outcome
from mcp_tools.models.base import digest, primary
from mcp_tools.models.stored import Status
from mcp_tools.signals import approval_requested
from mcp_tools.stored import lifecycle, recovery
from mcp_tools.text import storable

MAX_REASON_LENGTH = 1_000


class CannotDecide(PermissionDenied):
    """The message says why, to the person who tried."""


def pending() -> QuerySet[StoredCall]:
    calls: QuerySet[StoredCall] = primary(StoredCall).filter(status=Status.AWAITING_APPROVAL)
    return calls.filter(expires_at__gt=timezone.now()).order_by("created_at")


def obstacle(call: StoredCall, user: Any) -> str:
    """Why this user may not decide this call, or "" if they may."""
    if call.user_id is not None and call.user_id == user.pk:
        return "Nobody may approve or reject their own call."
    if not (user.is_active and user.has_perm(call.permission)):
        return f"Deciding this call needs the permission {call.permission}."
    return ""


def approve(call_id: str, user: Any, version: int | None = None) -> StoredCall:
    """`version` is that of the call as the user saw it. Raises CannotDecide."""
    call = _decidable(call_id, user, version)
    approver = _name_of(user)
    seal = _signer().sign(_terms(call, approver))
    if not lifecycle.move(call, Status.QUEUED, approver=approver, seal=seal, message=""):
        raise CannotDecide("Someone else has just decided or cancelled this call.")
    return call


def reject(call_id: str, user: Any, reason: str = "", version: int | None = None) -> StoredCall:
    """Raises CannotDecide."""
    call = _decidable(call_id, user, version)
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


def _decidable(call_id: str, user: Any, version: int | None) -> StoredCall:
    if in_handler.get():
        raise CannotDecide("No tool may approve or reject a call. A person has to.")
    if (call := recovery.find(call_id)) is None:
        raise CannotDecide(f"There is no call with the id {call_id!r}.")
    if call.status != Status.AWAITING_APPROVAL:
        decided = f", and was decided by {call.approver}" if call.approver else ""
        status = call.get_status_display().lower()
        raise CannotDecide(f"This call is not awaiting approval. It is {status}{decided}.")
    if reason := obstacle(call, user):
        raise CannotDecide(reason)
    if version not in (None, call.version):
        raise CannotDecide("This call has changed since it was shown. Look at it again.")
    return call


def _name_of(user: Any) -> str:
    return storable(str(user.get_username()), 255)


def _terms(call: StoredCall, approver: str) -> str:
    what = [call.registry, call.tool, call.arguments, call.review, call.rehearsal]
    what += [call.expected] if call.expected else []
    return digest(json.dumps([call.pk, *what, call.caller, call.permission, approver]))


def _signer() -> signing.Signer:
    return signing.Signer(salt="mcp_tools.approval")
