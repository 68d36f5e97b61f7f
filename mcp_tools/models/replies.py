"""The writes whose client has left: a mark while one still runs, and then its reply.

On SQLite the mark is an empty file beside the database, and only the reply is a row. The very call
that is to be marked may hold the one write lock, so a row could not be written until it had ended.
"""

import os
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from django.db import connections, models, router
from django.utils import timezone

from mcp_tools.database import file_of, writing
from mcp_tools.models.base import Expiring, primary
from mcp_tools.models.fields import SealedTextField

LIFETIME = 600  # Seconds for which a reply is kept.
LEASE = 10  # Seconds that a mark lasts unless it is renewed, in case its worker has died.


class LostReply(Expiring):
    id = models.CharField(max_length=32, primary_key=True)
    credential = models.CharField(max_length=64, db_index=True)  # A digest of it.
    digest = models.CharField(max_length=64)  # Of the tool and its arguments.
    is_running = models.BooleanField(default=True)
    reply = SealedTextField(blank=True)


class LostCall(NamedTuple):
    id: str
    credential: str
    digest: str
    is_running: bool = True

    def mark(self) -> None:
        if path := self._path:
            path.parent.mkdir(exist_ok=True)
            path.touch()
        else:
            LostReply.add(LEASE, **self._asdict())

    def renew(self) -> bool:
        """Says whether the mark was still there."""
        if (path := self._path) is None:
            return bool(self._row.update(expires_at=timezone.now() + timedelta(seconds=LEASE)))
        with suppress(FileNotFoundError):
            os.utime(path)
            return True
        return False

    def keep(self, reply: str) -> None:
        """In place of the mark, unless that has been removed. Raises Locked if SQLite is busy."""
        if (path := self._path) is None:
            expires_at = timezone.now() + timedelta(seconds=LIFETIME)
            self._row.update(is_running=False, reply=reply, expires_at=expires_at)
            return
        with writing(LostReply, patience=0.2):
            if path.exists():
                LostReply.add(LIFETIME, **{**self._asdict(), "is_running": False}, reply=reply)
        self.unmark()

    def unmark(self) -> None:
        if path := self._path:
            path.unlink(missing_ok=True)
        else:
            self._row.delete()

    def reply(self) -> str:
        return self._row.values_list("reply", flat=True).first() or ""

    def remove(self) -> bool:
        """Of all who try at once, one is told True."""
        if path := self._path:
            path.unlink(missing_ok=True)
        return bool(self._row.delete()[0])

    @property
    def _row(self) -> models.QuerySet[LostReply]:
        rows: models.QuerySet[LostReply] = primary(LostReply).filter(pk=self.id)
        return rows

    @property
    def _path(self) -> Path | None:
        return (folder := _folder()) and folder / f"{self.credential}.{self.digest}.{self.id}"


def lost_calls(credential: str) -> list[LostCall]:
    marks = _marks(credential)  # First, since a file goes only once its row is there.
    rows = LostReply.live().filter(credential=credential).values_list(*LostCall._fields)
    return [*marks, *map(LostCall._make, rows)]


def _marks(credential: str) -> list[LostCall]:
    folder, marks = _folder(), []
    for path in folder.glob("*.*.*") if folder and folder.is_dir() else ():
        with suppress(FileNotFoundError):
            owner, digest, id = path.name.split(".", 2)
            if (age := time.time() - path.stat().st_mtime) > LIFETIME:
                path.unlink()
            elif owner == credential and age < LEASE:
                marks.append(LostCall(id, owner, digest))
    return marks


def _folder() -> Path | None:
    database = file_of(connections[router.db_for_write(LostReply)])
    return Path(f"{database}-mcp") if database else None
