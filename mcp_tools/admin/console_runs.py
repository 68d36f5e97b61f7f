"""A form of the console is acted on once, however often it is sent and to whichever worker.

A row records that it ran. Its result is only cached, sealed, for a few minutes.
"""

import json
import time
from collections.abc import Callable
from contextlib import suppress

from django.core.cache import cache
from django.db import DatabaseError
from django.utils.translation import gettext as _

from mcp_tools.database import Locked
from mcp_tools.models import SpentState
from mcp_tools.models.base import primary
from mcp_tools.protocol import JSON
from mcp_tools.secrets.sealing import seal, unseal

RESULT_LIFETIME = 300
PATIENCE = 30  # Seconds that a repeat waits for the first to end.


def once(key: str, run: Callable[[], JSON]) -> JSON:
    """The outcome of run(), or that of the earlier run with this key."""
    try:
        if not SpentState.claim(key):
            return _earlier_outcome(key)
    except Locked:
        return {"error": _("The tool has not run, because the database is busy. Try again.")}
    outcome = run()
    with suppress(Exception):  # If the cache is down, a repeat still gets the summary.
        cache.set(_cache_key(key), seal(json.dumps(outcome, default=str)), RESULT_LIFETIME)
    with suppress(DatabaseError):  # The tool has run, so its result must be shown.
        primary(SpentState).filter(nonce=key).update(outcome=_summary(outcome))
    return outcome


def _earlier_outcome(key: str) -> JSON:
    ended = primary(SpentState).filter(nonce=key).exclude(outcome="")
    deadline = time.monotonic() + PATIENCE
    while (row := ended.first()) is None:
        if time.monotonic() > deadline:
            notice = _("The run has not ended, or its server was stopped. Look for it under Calls.")
            return {"notice": notice, "is_repeat": True}
        time.sleep(0.1)
    outcome = None
    with suppress(Exception):
        outcome = json.loads(unseal(cache.get(_cache_key(key))))
    return {**(outcome or {"notice": row.outcome}), "is_repeat": True}


def _summary(outcome: JSON) -> str:
    if "notice" in outcome:
        return str(outcome["notice"])
    if "error" in outcome or outcome["result"].get("isError"):
        return _("The run failed. Calls shows why.")
    if "inputRequests" in outcome["result"]:
        return _("The run stopped to ask a question. Run the tool again to answer it.")
    return _("The run succeeded. Its result is no longer kept.")


def _cache_key(key: str) -> str:
    return f"mcp_tools.console.{key}"
