"""Staff's writes take their turn at SQLite's lock, as a tool's do.

The admin reads and then writes in one transaction, which SQLite fails at once beside another
writer. Any write of its own also gives up after a few seconds behind a slow tool.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.contrib import messages
from django.db import router, transaction
from django.db.transaction import non_atomic_requests
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.translation import gettext as _

from mcp_tools.admin.base import BaseAdmin, ModelAdmin
from mcp_tools.models.sqlite import Locked, writing

View = Callable[..., HttpResponse]


def queued(view: View) -> Any:
    """For a ModelAdmin's view: a POST is one transaction, with the admin's own log entries."""

    @non_atomic_requests  # Or the request's transaction would begin first, without the write lock.
    @wraps(view)
    def wait_for_turn(self: ModelAdmin, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        _queue_session(request.session)
        if request.method != "POST":
            return view(self, request, *args, **kwargs)
        try:
            with writing(self.model), transaction.atomic(router.db_for_write(self.model)):
                return view(self, request, *args, **kwargs)
        except Locked:
            message = _("Nothing was changed, because the database is busy. Try again.")
            self.message_user(request, message, messages.ERROR)
            return HttpResponseRedirect(request.get_full_path())

    return wait_for_turn


class QueuedAdmin(BaseAdmin):
    @queued
    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        return super().add_view(request, *args, **kwargs)

    @queued
    def change_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        return super().change_view(request, *args, **kwargs)

    @queued
    def changelist_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        return super().changelist_view(request, *args, **kwargs)

    @queued
    def delete_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        return super().delete_view(request, *args, **kwargs)


def _queue_session(session: Any) -> None:
    """The login session is saved after the view, if it holds messages or is renewed each time."""
    if hasattr(session, "model"):  # It is kept in the database.
        save = session.save

        def save_in_turn(*args: Any, **kwargs: Any) -> None:
            with writing(session.model):
                save(*args, **kwargs)

        session.save = save_in_turn
