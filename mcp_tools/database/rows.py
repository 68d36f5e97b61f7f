"""Finding the app's own rows, noting that one was used, and clearing old ones away."""

import hashlib
import time
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from django.db import OperationalError, models, router, transaction
from django.utils import timezone

from mcp_tools import tenants
from mcp_tools.database.internals import is_adopted
from mcp_tools.database.sqlite import in_turn, writing
from mcp_tools.protocol.errors import MCPError

BATCH_SIZE = 500
SWEEP_INTERVAL = 60
TOUCH_INTERVAL = timedelta(minutes=1)

_next_sweeps: dict[tuple[object, str], float] = {}


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def primary(model: type[models.Model]) -> Any:
    """A queryset on the database that takes writes: a replica may not have the row yet."""
    return model._default_manager.using(router.db_for_write(model))


def require_tables() -> None:
    """Raises MCPError where django-tenants has put them out of reach, or apart from the users."""
    if reason := tenants.refusal():
        raise MCPError(reason, status=500)


def is_time_to_sweep(rows: object) -> bool:
    """True once a minute, for each kind of row and each tenant."""
    key, now = (rows, tenants.current()), time.monotonic()
    if is_due := now > _next_sweeps.get(key, 0):
        _next_sweeps[key] = now + SWEEP_INTERVAL
    return is_due


def sweep_again(rows: object) -> None:
    """There are more, so the next chance is not to wait for its minute."""
    _next_sweeps.pop((rows, tenants.current()), None)


def delete_batch(rows: models.QuerySet[Any]) -> int:
    """Delete a bounded number of rows, so that no lock is held for long."""
    keys = list(rows.order_by().values_list("pk", flat=True)[:BATCH_SIZE])
    if keys:
        with in_turn(rows.model):
            rows.filter(pk__in=keys).delete()
    return len(keys)


def touch(row: models.Model, field: str, **others: Any) -> None:
    """Note that a row was used, at most once a minute: a write per call would halve throughput."""
    last: datetime | None = getattr(row, field)
    now = timezone.now()
    if last is None or now - last > TOUCH_INTERVAL:
        write, using = partial(_touch, row, {field: now, **others}), router.db_for_write(type(row))
        if is_adopted(using):
            write()
        else:  # The site's middleware may have a transaction open, which would keep the row locked.
            transaction.on_commit(write, using)


def _touch(row: models.Model, values: dict[str, Any]) -> None:
    # Not worth waiting for. If the database is busy, the next request tries again.
    with suppress(OperationalError), writing(type(row), patience=0):
        primary(type(row)).filter(pk=row.pk).update(**values)
