"""What an exception means for the model and for the audit log."""

import logging
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from django import db
from django.core.exceptions import (
    NON_FIELD_ERRORS,
    ObjectDoesNotExist,
    PermissionDenied,
    ValidationError,
)
from django.core.management import CommandError
from django.http import Http404
from rest_framework.exceptions import APIException

from mcp_tools.calls.limits import Limited
from mcp_tools.changes.read_only import ADVICE, ReadWrote
from mcp_tools.conf import get_settings
from mcp_tools.exceptions import InvalidArguments, ToolError
from mcp_tools.models.audit import Outcome
from mcp_tools.protocol.errors import MCPError, Unavailable

MAX_LINES = 100

logger = logging.getLogger("mcp_tools")

_OUTCOMES = {400: Outcome.INVALID, **dict.fromkeys([401, 403, 429], Outcome.DENIED)}
_UNNAMED = {NON_FIELD_ERRORS, "non_field_errors", "detail"}


class Declined(ToolError):
    """The user did not confirm the call."""


class CommitFailed(Exception):
    """Its cause struck at the commit. The message says what became of the call's writes."""


@dataclass(frozen=True)
class Failure:
    outcome: Outcome
    message: str
    reference: str = ""
    not_found: bool = False
    kind: str = ""  # For the log, in place of the message. A crash's own text may hold anything.

    @property
    def detail(self) -> str:
        """For the audit log."""
        return self.kind or self.message


class Explained(Exception):
    """It has been through explain() already, as the failure of a call in a batch has."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def explain(error: BaseException, subject: str) -> Failure:
    """A deliberate error keeps its message. Any other is logged, and shows only a reference."""
    match error:
        case Explained():
            return error.failure
        case InvalidArguments():
            return Failure(Outcome.INVALID, str(error))
        case Declined():
            return Failure(Outcome.CANCELLED, str(error))
        case CommitFailed():
            failure = crash(error.__cause__ or error, subject)
            message, kind = f"{failure.message}\n{error}", f"{failure.kind}. {error}"
            return replace(failure, message=message, kind=kind)
        case ReadWrote():
            return Failure(Outcome.ERROR, str(error), kind=f"{error} {ADVICE}")
        case ToolError() | CommandError():
            return Failure(Outcome.ERROR, str(error) or "The call failed.")
        case Limited() | PermissionDenied():
            return Failure(Outcome.DENIED, str(error) or "You do not have permission to do that.")
        case ValidationError():
            details = error.message_dict if hasattr(error, "error_dict") else error.messages
            return Failure(Outcome.INVALID, _listed(details))
        case Http404() | ObjectDoesNotExist():
            kind = type(error).__qualname__.removesuffix("DoesNotExist").rstrip(".")
            fallback = "Not found." if isinstance(error, Http404) else f"{kind} not found."
            return Failure(Outcome.ERROR, str(error) or fallback, not_found=True)
        case APIException():
            outcome = _OUTCOMES.get(error.status_code, Outcome.ERROR)
            message = _listed(error.detail) or f"Failed with status {error.status_code}."
            return Failure(outcome, message, not_found=error.status_code == 404)
        case db.DataError() | ValueError() if "NUL (0x00)" in str(error):
            return Failure(Outcome.INVALID, "Text cannot contain the NUL character. Remove it.")
    return crash(error, subject)


def crash(error: BaseException, subject: str) -> Failure:
    reference = secrets.token_hex(6)
    logger.error("%r failed. Reference: %s", subject, reference, exc_info=error)
    cause = "A database error" if is_outage(error) else "An internal error"
    message = f"{cause} stopped the request. The site's logs have it under reference {reference}."
    if get_settings().EXPOSE_ERRORS:
        message += f"\n{type(error).__name__}: {error}".encode(errors="replace").decode()
    return Failure(Outcome.ERROR, message, reference, kind=type(error).__name__)


def as_protocol_error(error: Exception, subject: str) -> MCPError:
    """For a failure outside any handler."""
    if isinstance(error, Limited):
        refusal = Unavailable(str(error), status=429)
        refusal.retry_after = error.retry_after
        return refusal
    message = crash(error, subject).message
    return Unavailable(message) if is_outage(error) else MCPError(message, status=500)


def is_outage(error: BaseException) -> bool:
    return isinstance(error, db.OperationalError | db.InterfaceError)


def is_conflict(error: BaseException) -> bool:
    """Whether the database gave up this transaction for another's sake, as in a deadlock."""
    state = getattr(error.__cause__, "sqlstate", None) or getattr(error.__cause__, "pgcode", None)
    return is_outage(error) and (state in ("40001", "40P01") or error.args[:1] == (1213,))


def sole_cause(error: BaseException) -> BaseException:
    """What a TaskGroup wrapped, if it wrapped just one thing."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def _listed(details: Any) -> str:
    lines = _lines(details)
    shown = list(islice(lines, MAX_LINES))
    if more := sum(1 for _ in lines):
        shown.append(f"…and {more:,} more.")
    return "\n".join(shown)


def _lines(details: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    if isinstance(details, dict):
        for key, value in details.items():
            yield from _lines(value, path if key in _UNNAMED else (*path, str(key)))
    elif isinstance(details, list | tuple):
        for index, value in enumerate(details):
            yield from _lines(value, (*path, str(index)) if isinstance(value, dict) else path)
    elif details is not None:
        yield f"{'.'.join(path)}: {details}" if path else str(details)
