"""auth=: what a view sees as request.auth."""

import traceback
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from mcp_tools.declarations.context import Context

Auth = Callable[[Context], Any] | None

# One list of tools asks for each of them, and the project's function may well query.
_known: WeakKeyDictionary[Context, dict[Auth, Any]] = WeakKeyDictionary()


def callers_own(context: Context) -> Any:
    return context.auth


def check_auth(auth: Any) -> None:
    if auth is not None and not callable(auth):
        raise ValueError("auth takes None, or a function of the context.")


def credential(auth: Auth, context: Context) -> Any:
    if auth is None:
        return None
    known = _known.setdefault(context, {})
    if auth not in known:
        known[auth] = auth(context)
    return known[auth]


def note_wrong_credential(error: Exception, seen: Any) -> None:
    """Name the option in the log, if the view took request.auth for something that it is not."""
    kind = type(seen).__name__
    if not isinstance(error, AttributeError | TypeError) or repr(kind) not in str(error):
        return
    # Any variable may be None.
    if seen is None and ".auth" not in (traceback.extract_tb(error.__traceback__)[-1].line or ""):
        return
    error.add_note(
        f"The view may expect the site's own token as request.auth, which is a {kind} here. Give "
        "register_api() or register_viewset() auth=None, or a function that returns such a token."
    )
