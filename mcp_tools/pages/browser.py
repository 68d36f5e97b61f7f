"""Requesting a site's pages as one caller's browser would, with its own cookies and session.

The session is kept with the cookies, and never in the site's store, so it can sign nobody in.
"""

import re
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from http.cookies import Morsel
from typing import Any
from urllib.parse import unquote, urlsplit

from django.conf import settings
from django.contrib.auth import BACKEND_SESSION_KEY, HASH_SESSION_KEY, SESSION_KEY
from django.contrib.messages import ERROR, WARNING
from django.contrib.messages.storage.base import BaseStorage, Message
from django.contrib.sessions.backends.base import SessionBase
from django.core.exceptions import BadRequest, PermissionDenied, SuspiciousOperation
from django.http import Http404, HttpResponse
from django.urls import Resolver404, get_script_prefix, resolve
from django.utils import translation
from django.utils.crypto import salted_hmac
from django.utils.encoding import iri_to_uri
from django.utils.http import parse_http_date_safe

from mcp_tools.calls.callers import Caller, key_of
from mcp_tools.changes.read_only import undone_keys
from mcp_tools.database.rows import digest
from mcp_tools.exceptions import ToolError
from mcp_tools.files import ReturnedFile, chunks_of, error_text
from mcp_tools.models import BrowserState
from mcp_tools.pages.rules import Route, may_open
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import quoted
from mcp_tools.schemas.forms import text_of
from mcp_tools.site.passes import SitePass, answer_to, refusal, rendered
from mcp_tools.site.requests import Form, SiteRequest, Target
from mcp_tools.sources import html_forms

MAX_SIZE = 5_000_000  # Bytes of HTML.
MAX_REDIRECTS = 10
MAX_URL = 8_000

_ACCEPT = "text/html,application/xhtml+xml,*/*;q=0.8"
_SIGN_IN_KEYS = (SESSION_KEY, BACKEND_SESSION_KEY, HASH_SESSION_KEY)
# They describe the client's request to the endpoint, and not this one.
_ENDPOINTS_OWN = ("HTTP_COOKIE", "HTTP_ORIGIN", "HTTP_REFERER", "HTTP_X_REQUESTED_WITH")

During = Callable[[Any], AbstractContextManager[Any]]  # Takes the request, and wraps the view.


@dataclass
class Post:
    form: Form
    url_name: str  # The view that it may reach, whatever the middleware makes of its URL.
    referer: str


class Closed(PermissionDenied):
    """The same words for a page that is not open and for one that does not exist."""

    def __init__(self, url: str) -> None:
        # Without its query, which may be what signs in at another site.
        super().__init__(f"{quoted(url.partition('?')[0])} is not a page that you can open here.")


@dataclass
class Reply:
    """What the site answered to one request."""

    url: str  # Quoted, with its query and no host.
    response: Any
    messages: list[Message]
    urlconf: Any = None
    file: JSON | None = None  # The content block of a download.
    has_new_cookie: bool = False  # From the view itself, as middleware may set one at any request.

    @property
    def location(self) -> str | None:
        is_redirect = self.response.status_code // 100 == 3 and self.response.has_header("Location")
        return html_forms.resolve(self.url, self.response["Location"]) if is_redirect else None

    def check(self) -> None:
        if (status := self.response.status_code) >= 400:
            words = [f"{status} {error_text(self.response)}", *labelled(self.messages)]
            raise ToolError("\n".join(words))

    @property
    def html(self) -> str:
        """Raises ToolError if it is too large."""
        if self.file or not _is_page(self.response):
            return ""
        return _content(self.response).decode(self.response.charset, "replace")


def labelled(messages: Iterable[Message]) -> list[str]:
    """A page shows a message's level by its colour."""
    return [
        ("Error: " if each.level >= ERROR else "Warning: " if each.level >= WARNING else "")
        + each.message
        for each in messages
    ]


@dataclass
class Jar:
    """All that a browser remembers of a site."""

    id: str  # In the session's cookie, by which a cache tells one visitor from another.
    cookies: dict[str, tuple[str, float | None]] = field(default_factory=dict)  # With its expiry.
    session: str = ""  # As the site serializes it.

    def copy(self) -> "Jar":
        return Jar(self.id, dict(self.cookies), self.session)

    def texts(self, names: Iterable[str]) -> dict[str, str]:
        return {name: self.cookies[name][0] for name in names if name in self.cookies}

    def header(self) -> str:
        now = time.time()
        pairs = {
            name: text for name, (text, until) in self.cookies.items() if (until or now) >= now
        }
        pairs[settings.SESSION_COOKIE_NAME] = self.id
        return "; ".join(f"{name}={text}" for name, text in pairs.items())

    def take(self, cookies: Mapping[str, Morsel[str]]) -> None:
        for name, cookie in cookies.items():
            until: float | None = parse_http_date_safe(cookie["expires"])
            if cookie["max-age"] != "":
                until = time.time() + int(cookie["max-age"])
            text, old_until = self.cookies.get(name, (None, None))
            if name == settings.SESSION_COOKIE_NAME or (until is not None and until <= time.time()):
                self.cookies.pop(name, None)
            # One that is sent again with every page, as that of CSRF is, must not cost a write.
            elif text != cookie.coded_value or (old_until and old_until < time.time() + 86_400):
                self.cookies[name] = cookie.coded_value, until


def owner_of(caller: Caller) -> str:
    """Each of a user's credentials has a browser of its own."""
    return f"{caller.registry.key} {caller.identity} {key_of(caller.auth)}"


class Browser:
    def __init__(self, caller: Caller) -> None:
        self.caller, self._original = caller, caller.request
        self.owner = owner_of(caller)
        # Anonymous callers at one address are not one person, so only a handle carries their jar.
        self.is_anonymous = not caller.request.user.is_authenticated
        if self.is_anonymous:
            self.jar = Jar(secrets.token_hex(16))
        elif stored := BrowserState.load(digest(self.owner)):
            self.jar = Jar(**stored)
        else:
            self.jar = Jar(salted_hmac(__name__, self.owner, algorithm="sha256").hexdigest()[:32])
        self._stored = self.jar.copy()

    def save(self) -> None:
        if not self.is_anonymous and self.jar != self._stored:
            BrowserState.keep(digest(self.owner), vars(self.jar), settings.SESSION_COOKIE_AGE)

    def local(self, url: str) -> str | None:
        """A URL of this site as its path and query, or None for any other."""
        try:
            parts = urlsplit(url)
        except ValueError:
            return None
        if parts.scheme not in ("", "http", "https") or len(url) > MAX_URL:
            return None
        if parts.netloc and parts.netloc.lower() != self._original.get_host().lower():
            return None
        path = parts.path or "/"
        if not unquote(path).startswith(get_script_prefix()) or path.startswith("//"):
            return None
        return str(iri_to_uri(path + (f"?{parts.query}" if parts.query else "")))

    def route_of(self, url: str, urlconf: Any = None) -> Route | None:
        """For a local URL. Middleware may yet send a request for it elsewhere."""
        path = "/" + unquote(url.partition("?")[0]).removeprefix(get_script_prefix())
        language = translation.get_language_from_path(path)
        with suppress(Resolver404), translation.override(language) if language else nullcontext():
            return Route.matched(resolve(path, urlconf or getattr(self._original, "urlconf", None)))
        return None

    def open(
        self, url: str, said: list[Message] | None = None, during: During | None = None
    ) -> Reply:
        """Follows redirects, and gathers their messages. Raises for any refusal."""
        said = [] if said is None else said
        for count in range(MAX_REDIRECTS):
            try:
                reply = self.request(url, None, during)
            except Closed as error:
                if count:
                    words = f"The site redirected, but {error}"
                    raise PermissionDenied("\n".join([words, *labelled(said)])) from None
                raise
            said += reply.messages
            if reply.location is None:
                reply.messages = said
                reply.check()
                return reply
            url = reply.location
        raise ToolError(f"The site redirected {MAX_REDIRECTS} times, and never gave a page.")

    def request(self, url: str, post: Post | None = None, during: During | None = None) -> Reply:
        if (local := self.local(url)) is None or "%00" in local or "\0" in local:
            raise Closed(url)
        registry, route = self.caller.registry, self.route_of(local)
        if route and not may_open(registry, route):  # Before the middleware can act on it.
            raise Closed(local)
        request, file, cookies = self._request_for(local, post), None, set[str]()

        def work(site_pass: SitePass[None]) -> None:
            nonlocal file
            found = Route.matched(site_pass.request.resolver_match)
            if not may_open(registry, found) or (post and found.name != post.url_name):
                raise Closed(local)
            with during(site_pass.request) if during else nullcontext():
                response = _answer(site_pass)
            cookies.update(response.cookies.keys() - {settings.CSRF_COOKIE_NAME})
            # A stream's code must run here, where it has the user's tenant and time zone.
            if not response.streaming:
                site_pass.response = response
            elif _is_page(response) or response.status_code >= 300:
                content, status = _content(response), response.status_code
                site_pass.response = HttpResponse(content, response.get("Content-Type"), status)
            else:
                file = ReturnedFile(response, site_pass.request).block()

        site_pass = SitePass(request, work)
        site_pass.send()
        reply = Reply(local, site_pass.reply, request.said, getattr(request, "urlconf", None), file)
        status = reply.response.status_code
        if site_pass.outcome.done():
            site_pass.result()
        elif route is None and not reply.location:
            raise Closed(local)
        elif status >= 400:
            raise refusal(reply.response)
        if status in (200, 201) and not (file or _is_page(reply.response)):
            reply.file = ReturnedFile(reply.response, request).block()
        earlier = self.jar.texts(cookies)
        self._remember(request, reply.response)
        reply.has_new_cookie = self.jar.texts(cookies) != earlier
        return reply

    def _request_for(self, url: str, post: Post | None) -> "_PageRequest":
        path, _, query = url.partition("?")
        target = Target("GET", unquote(path), query, accept=_ACCEPT)
        if form := post and post.form:
            target = Target(
                "POST", target.path, query, form.body(), form.content_type, _ACCEPT, form
            )
        request = _PageRequest(self._original, target)
        for name in _ENDPOINTS_OWN:
            request.META.pop(name, None)
        request.META["HTTP_COOKIE"] = self.jar.header()
        if post:
            origin = f"{request.scheme}://{request.get_host()}"
            request.META |= {"HTTP_ORIGIN": origin, "HTTP_REFERER": origin + post.referer}
        request.sign_in(self._original.user, self.caller.auth)
        # As in a browser, a form that the site's users wrote into a page then gets nowhere.
        request._dont_enforce_csrf_checks = False
        request.said, request.own_session = [], _Session(self.jar, request._session_data)
        return request

    def _remember(self, request: "_PageRequest", response: Any) -> None:
        """But not the id of a row that was undone, such as a new cart, which another may get."""
        cookies, session = response.cookies, request.own_session
        self.jar.take({k: each for k, each in cookies.items() if not _names_undone(each.value)})
        if session.modified:
            earlier = session.load() if undone_keys() else {}
            for key in [key for key, value in session.items() if _names_undone(value)]:
                del session[key]
                if key in earlier:
                    session[key] = earlier[key]
            self.jar.session = session.dump()


def _names_undone(value: Any) -> bool:
    keys = undone_keys()
    return bool(keys) and not keys.isdisjoint(re.findall(r"[\w-]+", str(value)))


def _answer(site_pass: SitePass[Any]) -> Any:
    try:
        return rendered(site_pass.view(), site_pass.request)
    except (BadRequest, SuspiciousOperation) as error:
        raise ToolError(f"The site refused: {error}") from error
    except (Http404, PermissionDenied):
        raise
    except Exception as error:
        if (response := answer_to(error, site_pass.request)) is None:
            raise
        return response


def _is_page(response: Any) -> bool:
    is_saved = response.get("Content-Disposition", "").lower().startswith("attachment")
    return not is_saved and "html" in response.get("Content-Type", "").partition(";")[0].lower()


def _content(response: Any) -> bytes:
    try:
        return b"".join(chunks_of(response, MAX_SIZE))
    except ToolError:
        raise ToolError(
            f"The page is over the limit of {MAX_SIZE // 1_000_000} MB, or cannot be decoded. "
            "Narrow it with a filter or a search."
        ) from None


class _PageRequest(SiteRequest):
    """The site's middleware gives it a session and a store for messages, and it keeps its own."""

    said: list[Message]
    own_session: "_Session"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "session":
            value = self.own_session
        elif name == "_messages":
            value = _Messages(self)
        super().__setattr__(name, value)


class _Session(SessionBase):
    def __init__(self, jar: Jar, fixed: dict[str, str]) -> None:
        super().__init__(jar.id)
        self._stored, self._fixed = jar.session, fixed

    def load(self) -> dict[str, Any]:
        data = self.serializer().loads(self._stored.encode("latin-1")) if self._stored else {}
        return {**data, **self._fixed}

    def dump(self) -> str:
        data = {key: value for key, value in self.items() if key not in _SIGN_IN_KEYS}
        return str(self.serializer().dumps(data).decode("latin-1")) if data else ""

    def exists(self, session_key: str | None) -> bool:
        return False

    def _do_nothing(self, *args: Any, **kwargs: Any) -> None:
        pass

    create = save = delete = _do_nothing


class _Messages(BaseStorage):
    """A result lists them apart, so no template is given any."""

    def add(self, level: int, message: Any, extra_tags: Any = "") -> None:
        if message and int(level) >= self.level:
            said = Message(level, text_of(message))  # Now, while the page's language is active.
            self.request.said.append(said)  # type: ignore[attr-defined]

    def _get(self, *args: Any, **kwargs: Any) -> tuple[list[Any], bool]:
        return [], True

    def _store(self, *args: Any, **kwargs: Any) -> list[Any]:
        return []
