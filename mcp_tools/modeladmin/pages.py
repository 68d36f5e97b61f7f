"""Opening a page of the admin as the caller, and reading its template context or its HTML."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from django.contrib.messages import ERROR, INFO, WARNING
from django.contrib.messages.storage.base import BaseStorage
from django.core.exceptions import SuspiciousOperation
from django.db import connections
from django.http import QueryDict
from django.template.response import SimpleTemplateResponse
from django.urls import reverse
from django.utils import translation
from django.utils.datastructures import MultiValueDict

from mcp_tools.calls import batches, effects
from mcp_tools.changes.data import LOG_ENTRY, find_model
from mcp_tools.changes.read_only import is_bookkeeping
from mcp_tools.changes.recorder import Recorder
from mcp_tools.declarations.context import Context
from mcp_tools.exceptions import ToolError
from mcp_tools.files import error_text
from mcp_tools.models.audit import Action
from mcp_tools.schemas.forms import text_of
from mcp_tools.site.passes import SitePass, describe
from mcp_tools.site.requests import Form, SiteRequest, Target
from mcp_tools.sources.html_forms import HtmlForm, base_of, parse, read_forms

T = TypeVar("T")
Adjuster = Callable[[Any], Any]

PARTLY_DONE = "Warning: Some changes were saved, but the admin also reported this:"
ONLY_MAILED = "Warning: No row was changed, but mail was sent. The admin also reported this:"

# The methods that see a page's context, or the part of it that tools read.
_SEE_CONTEXT = ("render_change_form", "render_delete_form", "get_changelist_instance")

_seen: ContextVar[dict[str, Any] | None] = ContextVar("seen", default=None)
_adjusters: ContextVar[dict[str, Adjuster] | None] = ContextVar("adjusters", default=None)
_request: ContextVar[Any] = ContextVar("request", default=None)


@dataclass
class Page:
    """What a view answered."""

    request: Any
    response: Any
    context: dict[str, Any]
    messages: list[Any]
    has_saved: bool  # Whether a post has changed any row.
    has_mailed: bool = False
    changed: frozenset[str] = frozenset()  # The labels of those rows' models.

    @cached_property
    def redirect(self) -> SplitResult | None:
        if not self.response.has_header("Location") or self.response.status_code // 100 != 3:
            return None
        url = urlsplit(urljoin(quote(self.request.path), self.response["Location"]))
        return url._replace(path=unquote(url.path))

    @property
    def is_html(self) -> bool:
        """Whether it is a page to look at, and no file, redirect or error."""
        response = self.response
        is_file = response.streaming or response.has_header("Content-Disposition")
        is_html = response.get("Content-Type", "").startswith("text/html")
        return response.status_code == 200 and is_html and not is_file

    @cached_property
    def html(self) -> str:
        """Rendering is most of what a page costs, so a standard page is read without it."""
        if not self.is_html:
            return ""
        if isinstance(self.response, SimpleTemplateResponse):
            self.response.render()
        return str(self.response.content.decode(self.response.charset, "replace"))

    @cached_property
    def document(self) -> Any:
        return parse(self.html)

    @cached_property
    def forms(self) -> list[HtmlForm]:
        return read_forms(self.html, self.request.get_full_path(), self.document)

    @cached_property
    def base(self) -> str:
        return base_of(self.document, self.request.get_full_path())

    def is_local(self, url: str) -> bool:
        parts = urlsplit(url)
        is_web = parts.scheme in ("", "http", "https")
        return is_web and parts.netloc in ("", self.request.get_host())

    def is_at(self, url: str) -> bool:
        """Whether a URL on the page leads back to it."""
        return self.is_local(url) and unquote(urlsplit(url).path) == self.request.path

    def said(self, lowest: int = INFO) -> list[str]:
        return [text_of(each.message) for each in self.messages if each.level >= lowest]

    def report(self) -> list[str]:
        """Every message. A page shows a warning by its colour, so here it gets a label."""
        return [
            ("Warning: " if each.level >= WARNING else "") + text_of(each.message)
            for each in self.messages
        ]

    def check(self) -> None:
        """Raises ToolError if the view reported an error."""
        if self.has_error:
            raise self.refusal("The admin refused.")

    def warnings(self, *, has_saved: bool, has_mailed: bool = False) -> list[str]:
        """An error undoes nothing in a browser, so it raises only if nothing was done.

        In a batch, which is all or nothing, it always does.
        """
        if not ((has_saved or has_mailed) and self.has_error) or batches.is_in_batch():
            self.check()
            return self.said(WARNING)
        return [PARTLY_DONE if has_saved else ONLY_MAILED, str(self.refusal(""))]

    @property
    def has_error(self) -> bool:
        return bool(self.said(ERROR)) or self.response.status_code >= 400

    def refusal(self, problem: str) -> ToolError:
        """In the admin's own words, if it gave any."""
        if said := self.said(WARNING):
            return ToolError("\n".join(said))
        if self.response.status_code >= 400:
            return ToolError(f"{self.response.status_code} {error_text(self.response)}")
        return ToolError(
            " ".join([problem, f"It answered {describe(self.response)}.", *self.said()])
        )


def url_of(site: Any, name: str, *args: str) -> str:
    """The path of one of an admin site's views, not quoted. Raises NoReverseMatch."""
    language = translation.get_language()
    with suppress(LookupError):  # Under i18n_patterns(), "en-us" is served at /en/.
        language = translation.get_supported_language_variant(language or "")
    is_active = language == translation.get_language()
    with nullcontext() if is_active else translation.override(language):
        return unquote(reverse(f"{site.name}:{name}", args=args, current_app=site.name))


def get(path: str, query: str = "") -> Target:
    return Target("GET", path, query, accept="text/html,*/*")


def post(
    path: str, data: QueryDict, files: "MultiValueDict[str, Any] | None" = None, query: str = ""
) -> Target:
    form = Form(data, files or MultiValueDict())
    return Target("POST", path, query, form.body(), form.content_type, "text/html,*/*", form)


def open_page(
    context: Context,
    target: Target,
    read: Callable[[Page], T],
    during: Callable[[Any], AbstractContextManager[Any]] = nullcontext,
    *,
    acts: bool = False,
) -> T:
    """What `read` makes of the page. `during` takes the request, and wraps the view and `read`.

    `acts` is for the site's own code, which may write on a GET too. An entry in the admin's log
    then counts as something saved. An add, change or delete page makes one whatever it did.
    """

    def counts(model: Any) -> bool:
        return (acts or model._meta.label != LOG_ENTRY) and not is_bookkeeping(model)

    def work(site_pass: SitePass[T]) -> T:
        request = site_pass.request
        recorder = Recorder(records=counts)
        may_write = acts or target.form is not None
        mail_before = effects.mail_count() if may_write else None
        with during(request), _own_messages(request) as said:
            with _seeing_context(request) as seen, recorder if may_write else nullcontext():
                response = site_pass.view()
            shown = _context_of(response, seen, is_post=target.form is not None)
            changed = frozenset(_changed_models(recorder))
            page = Page(request, response, shown, list(said), bool(changed), changed=changed)
            page.has_mailed = mail_before is not None and effects.mail_count() > mail_before
            if page.redirect:  # Nobody reads the HTML of any other, so it is not rendered.
                site_pass.response = response
            return read(page)

    try:
        return inside_site(context, target, work)
    except SuspiciousOperation as error:
        raise ToolError(f"The admin refused: {error}") from error


def inside_site(context: Context, target: Target, work: Callable[[SitePass[T]], T]) -> T:
    """Run `work` where the view would run, so that it has the user's tenant, zone and language."""
    request = SiteRequest(context.request, target)
    request.sign_in(context.user, context.auth)
    token = _request.set(request)
    try:
        return SitePass(request, work).run()
    finally:
        _request.reset(token)


def absolute(url: str) -> str:
    """On the host of the page that is open."""
    request = _request.get()
    return str(request.build_absolute_uri(url)) if request else url


@contextmanager
def adjusting(admin: Any, **adjusters: Adjuster) -> Iterator[None]:
    """In here, what each named method of the admin returns is passed through a function."""
    hook_into(admin, *adjusters)
    token = _adjusters.set(adjusters)
    try:
        yield
    finally:
        _adjusters.reset(token)


def hook_into(admin: Any, *names: str) -> None:
    """On this one object, and not its class. Outside a call, a hook only calls the method."""

    def hook(name: str, own: Any, /, *args: Any, **kwargs: Any) -> Any:
        value = (own or getattr(type(admin), name).__get__(admin))(*args, **kwargs)
        if name in _SEE_CONTEXT and (seen := _seen.get()) is not None:
            is_list = name == "get_changelist_instance"
            seen.update({"cl": value} if is_list else kwargs.get("context") or args[1])
        adjust = (_adjusters.get() or {}).get(name)
        return adjust(value) if adjust else value

    for name in names:
        own = vars(admin).get(name)
        if hasattr(admin, name) and not isinstance(own, _Hook):
            setattr(admin, name, _Hook(hook, name, own))


def _changed_models(recorder: Recorder) -> Iterator[str]:
    """A row that was saved as it was changes only its auto_now fields, which do not count."""
    if recorder.is_empty or any(c.needs_rollback for c in connections.all(initialized_only=True)):
        return
    changes = recorder.changes()
    for row in changes["rows"]:
        model = find_model(row["model"])
        fields = model._meta.fields if model else ()
        stamps = {field.name for field in fields if getattr(field, "auto_now", False)}
        if row["action"] != Action.UPDATED or {each["name"] for each in row["fields"]} - stamps:
            yield row["model"]
    yield from (each["model"] for each in changes["unlisted"] if each["count"] != 0)


class _Hook(partial[Any]):
    pass


class _Messages(BaseStorage):
    def _get(self, *args: Any, **kwargs: Any) -> tuple[list[Any], bool]:
        return [], True


@contextmanager
def _own_messages(request: Any) -> Iterator[BaseStorage]:
    """Collect the view's messages apart from the user's own, so that none reaches their browser."""
    original = getattr(request, "_messages", None)
    request._messages = storage = _Messages(request)
    storage.level = INFO
    try:
        yield storage
    finally:
        if original is None:
            del request._messages
        else:
            request._messages = original


@contextmanager
def _seeing_context(request: Any) -> Iterator[dict[str, Any]]:
    if admin := getattr(request.resolver_match.func, "model_admin", None):
        hook_into(admin, *_SEE_CONTEXT)
    seen: dict[str, Any] = {}
    token = _seen.set(seen)
    try:
        yield seen
    finally:
        _seen.reset(token)


def _context_of(response: Any, seen: dict[str, Any], *, is_post: bool) -> dict[str, Any]:
    """A response from render() keeps only its HTML, so that has what the admin's methods saw."""
    if isinstance(response, SimpleTemplateResponse):
        return response.context_data or {}
    if is_post:  # The list is built before an action runs, whatever that goes on to show.
        seen.pop("cl", None)
    return seen if response.status_code == 200 else {}
