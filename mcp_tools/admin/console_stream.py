"""A run of the console as a stream, for the page's script. Dropping it cancels the run.

Each line is JSON: {"steps": [...]} while the tool runs, and at the end {"html": ...} or
{"error": ...}. A stream's body is read after the middleware has returned, so the tool runs on a
thread of its own, in a fresh pass through the middleware.
"""

import asyncio
import json
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import closing

from django.core.exceptions import PermissionDenied
from django.core.handlers.asgi import ASGIRequest
from django.db import connections
from django.http import HttpRequest, StreamingHttpResponse
from django.template.loader import render_to_string
from django.urls import get_script_prefix, set_script_prefix
from django.utils.translation import gettext as _

from mcp_tools.admin.console import Console, shown_steps
from mcp_tools.http.replies import event_reply
from mcp_tools.protocol import JSON
from mcp_tools.site.passes import SitePass, describe
from mcp_tools.site.requests import SiteRequest

CONTENT_TYPE = "application/x-ndjson"
TEMPLATE = "admin/mcp_tools/toolsetting/console.html"
TICK = 0.1  # Seconds between lines. WSGI learns that the browser has gone only by writing to it.

logger = logging.getLogger("mcp_tools")


def stream(
    request: HttpRequest, open_console: Callable[[HttpRequest], Console]
) -> StreamingHttpResponse:
    lines = _Run(request, open_console).lines()
    body = _paced_async(lines) if isinstance(request, ASGIRequest) else _paced(lines)
    return StreamingHttpResponse(
        body, headers={**event_reply().headers, "Content-Type": CONTENT_TYPE}
    )


class _Run:
    def __init__(
        self, request: HttpRequest, open_console: Callable[[HttpRequest], Console]
    ) -> None:
        self._pass = SitePass(SiteRequest(request), lambda each: self._render(each.request))
        self._open_console = open_console
        self._user_id, self._script_prefix = request.user.pk, get_script_prefix()
        self._console: Console | None = None
        self._is_dropped = False
        self._ending = {"error": _("The console failed. Calls shows whether the tool ran.")}

    def lines(self) -> Generator[bytes, None, None]:
        """Never blocks, so that it serves an event loop too."""
        thread = threading.Thread(target=self._send, name="mcp-console", daemon=True)
        thread.start()
        sent = 0
        try:
            while thread.is_alive():
                fresh = self._console.transport.notifications[sent:] if self._console else []
                sent += len(fresh)
                yield _line({"steps": shown_steps(fresh)})
            yield _line(self._ending)
        finally:
            self._is_dropped = True
            if self._console:
                self._console.transport.cancel()

    def _send(self) -> None:
        set_script_prefix(self._script_prefix)
        try:
            self._pass.send()
            if self._pass.outcome.done():
                self._ending = {"html": self._pass.outcome.result()}
            else:
                refused = _("The tool has not run, as the site answered %s.")
                self._ending = {"error": refused % describe(self._pass.reply)}
        except Exception:
            logger.exception("The console failed.")
        finally:
            connections.close_all()

    def _render(self, request: HttpRequest) -> str:
        if request.user.pk != self._user_id:
            raise PermissionDenied("The user has signed out.")
        self._console = console = self._open_console(request)
        if self._is_dropped:
            console.transport.cancel()
        return render_to_string(TEMPLATE, console.context(), request)


def _line(message: JSON) -> bytes:
    return json.dumps(message).encode() + b"\n"


def _paced(lines: Generator[bytes, None, None]) -> Iterator[bytes]:
    with closing(lines):
        for line in lines:
            yield line
            time.sleep(TICK)


async def _paced_async(lines: Generator[bytes, None, None]) -> AsyncIterator[bytes]:
    with closing(lines):
        for line in lines:
            yield line
            await asyncio.sleep(TICK)
