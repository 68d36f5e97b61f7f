"""Submitting a form, and finding out what the site made of it.

A status does not tell: sites refuse with 200, 302, 400 and 422. So this goes by the errors of the
forms that the view validated, by its messages, and by what it did.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from django.contrib.messages import ERROR, WARNING
from django.core.exceptions import PermissionDenied
from django.db import connections
from django.http import Http404, QueryDict
from django.utils import translation

from mcp_tools.calls import effects
from mcp_tools.calls.secrets import CallMask
from mcp_tools.changes.data import Changes, find_field, find_model, is_log, model_name
from mcp_tools.changes.read_only import Guard, is_bookkeeping
from mcp_tools.changes.recorder import Recorder
from mcp_tools.database import watcher
from mcp_tools.exceptions import InvalidArguments, ToolError
from mcp_tools.models.audit import Action
from mcp_tools.pages.browser import Browser, Post, Reply, labelled
from mcp_tools.pages.reading import Page
from mcp_tools.pages.results import CSRF_FIELD, Handle, Presenter, values_in
from mcp_tools.pages.rules import Route
from mcp_tools.protocol import JSON
from mcp_tools.schemas.errors import Misfit, refuse
from mcp_tools.secrets.masking import MASK
from mcp_tools.secrets.policy import is_secret_field, is_secret_key
from mcp_tools.secrets.results import current_mask
from mcp_tools.site.requests import Form
from mcp_tools.sources.bound_forms import Posted, watch_post
from mcp_tools.sources.html_forms import Button, Field, HtmlForm, resolve

_VERBS = {Action.CREATED: "added", Action.UPDATED: "changed", Action.DELETED: "deleted"}
_TYPED = ("text", "textarea", "email", "url")  # The controls whose text is usually stored as it is.
_CHANGED = "form: The page has changed since you opened it, so nothing was sent. Open it again."
_REFUSED = "The site refused the form."
_UNCHANGED = "No row was changed, whatever the site's reply says. If one should be, it is not done."
_LATER = "The form itself changed no row, but the page that it led to did. Read the site's reply."
_WARNED = "The site gave a warning, so some or all of this may not be done. Read `messages`."
_NOT_STORED = (
    "What you typed is in none of the rows that changed. Read the site's reply before you take "
    "this as done."
)


def button_of(form: HtmlForm, wanted: str | None) -> Button | None:
    try:
        return form.button(wanted)
    except Misfit as misfit:
        raise refuse([f"button: {misfit}"]) from None


class Submission:
    """A form that has been filled in. Making one raises InvalidArguments, and posts nothing."""

    def __init__(self, browser: Browser, handle: Handle, values: JSON, button: str | None) -> None:
        self._browser, self._handle = browser, handle
        browser.jar = handle.jar or browser.jar
        self._before: Page | None = None
        self._form = handle.form if handle.page["is_reply"] else self._fetch_again(handle.form)
        self._values = values
        self.filled = self._form.fill(values, button_of(self._form, button))

    def _fetch_again(self, seen: HtmlForm) -> HtmlForm:
        """So that a field which is left out keeps its present value."""
        browser, jar = self._browser, self._browser.jar.copy()
        with _without_effects():  # Opening the page sent no mail the first time either.
            reply = browser.open(self._handle.page["url"])
        self._before = Page(reply.html, reply.url, browser.local)
        alike = [each.form for each in self._before.forms if _outline(each.form) == _outline(seen)]
        same = [form for form in alike if _hidden(form) == _hidden(seen)]
        unchanged = [f for f in same or alike if values_in(f) == self._handle.data["values"]]
        if same and (unchanged or len(same) == 1):
            return (unchanged or same)[0]
        if not unchanged:
            raise refuse([_CHANGED])
        # A hidden field may say which row this is, so it goes as it was shown, as from a browser.
        # Or it is a nonce, which the session of that time has.
        browser.jar = jar
        return replace(unchanged[0], hidden=seen.hidden)

    def for_review(self) -> JSON:
        """What a person who confirms or approves it is shown, in the page's own words."""
        page, filled, mask = self._handle.page, self.filled, current_mask()
        about = {
            "page": page["url"],
            "title": page["title"],
            "form": self._handle.data["about"],
            "sent to": filled.url,
            "button": filled.button and filled.button.label,
            "hidden fields": {name: each[-1] for name, each in _hidden(self._form).items()},
        }
        shown = {name: each for name, each in about.items() if each}
        values = {
            f"{each.label} ({name})" if each.label else name: _in_words(each, self._values[name])
            for name, each in filled.given.items()
        }
        # An agent's own values are not masked by their looks, or it could choose what goes unseen.
        return (mask.data(shown) if mask else shown) | {"values": values}

    def send(self, route: Route, presenter: Presenter) -> tuple[JSON, JSON | None]:
        """The result, and the content block of any download. Raises ToolError for a refusal."""
        self._handle.spend()
        browser, filled, seen = self._browser, self.filled, _Observer()
        try:
            form = Form(filled.data, filled.files)
            post = Post(form, route.name, self._handle.page["url"])
            reply = browser.request(filled.url, post, seen.watching)
            page = self._judge(reply, seen)
        except (ToolError, PermissionDenied, Http404) as error:
            if seen.has_mailed:
                raise ToolError(f"{error}\nNothing was saved, but the site sent mail.") from error
            raise
        messages, is_reply = reply.messages, reply.location is None
        result: JSON = {"changed": seen.changes}
        later: list[_Observer] = []

        def watch(request: Any) -> AbstractContextManager[None]:
            later.append(_Observer())
            return later[-1].watching(request)

        is_done = seen.has_written or seen.has_mailed
        try:  # It is done, whatever is wrong with the page that follows.
            if location := reply.location:
                if self._is_callers_choice(location):
                    with _as_a_read():
                        reply = browser.open(location, messages)
                else:  # The view there may do some of the work, or all of it.
                    reply = browser.open(location, messages, watch)
                page = None if reply.file else Page(reply.html, reply.url, browser.local)
        except (ToolError, PermissionDenied, Http404) as error:
            if not (is_done or messages or any(e.changes or e.has_mailed for e in later)):
                # It may want a sign-in.
                raise ToolError(f"The site saved nothing, and redirected. {error}") from error
            result["not_shown"] = [f"The page that follows. {error}"]
        if any(each.has_mailed for each in (seen, *later)):
            result["sent_mail"] = True
        elif not is_done and (complaints := labelled(m for m in messages if m.level >= ERROR)):
            raise ToolError("\n".join([_REFUSED, *complaints]))
        result["changed"] += [line for each in later for line in each.changes]
        if not is_done or not (result["changed"] or seen.has_mailed):  # Saved as it was.
            result["notice"] = _LATER if result["changed"] else _UNCHANGED
        elif any(each.level >= WARNING for each in messages):
            result["notice"] = _WARNED
        elif not (messages or "sent_mail" in result or self._is_stored([seen, *later])):
            result["notice"] = _NOT_STORED
        if page:
            return result | presenter.result(reply, page, is_reply=is_reply), None
        return result | ({"messages": labelled(messages)} if messages else {}), reply.file

    def _judge(self, reply: Reply, seen: "_Observer") -> Page | None:
        """Raises ToolError unless the site accepted it. It gives the reply's own page, if any."""
        names = {*self._form.fields, *self.filled.data, *self.filled.given}
        with translation.override(seen.language):
            errors = seen.posted.errors(names, of_absent_fields=not seen.has_written)
            errors += seen.posted.misread(self._values)
        if errors:
            raise refuse(errors)
        level = ERROR if seen.has_written or seen.has_mailed else WARNING
        if complaints := labelled(each for each in reply.messages if each.level >= level):
            raise ToolError("\n".join([_REFUSED, *complaints]))
        status, page = reply.response.status_code, None
        if not (reply.location or reply.file):
            page = Page(reply.html, reply.url, self._browser.local)
        if page:  # Once something is saved, an alert elsewhere on the page may be about anything.
            marked = page.errors(only_in_forms=seen.has_written and status < 400)
            earlier = self._before.errors() if self._before else self._handle.page["errors"]
            if errors := [each for each in marked if each not in earlier]:
                raise refuse(errors)
        reply.check()
        if status in (307, 308):
            raise ToolError("The site wants the form sent to another address, which was not done.")
        if ignored := seen.posted.ignored(self._altered()):
            problem = "The site ignored this field, so nothing was saved. Leave it out."
            raise InvalidArguments([f"{name}: {problem}" for name in ignored])
        if lost := seen.emptied & seen.posted.absent(names):
            raise ToolError(
                f"The site would have emptied {', '.join(sorted(lost))}, for which the page has no "
                "field, so nothing was saved. The form seems to need JavaScript."
            )
        if seen.has_acted or reply.messages or reply.file or reply.has_new_cookie:
            return page
        if page is not None and not self._repeats(page):
            return page
        if reply.location and self._is_carried_to(reply.location):
            return None
        effects.afterwards(self._handle.spend_again)  # It may be done, so no retry may repeat it.
        where = f" It led to {reply.location.partition('?')[0]}." if reply.location else ""
        raise ToolError(
            "Nothing shows whether the site acted on the form: it changed no row, and gave no "
            f"message.{where} It may have ignored the form, as when that needs JavaScript, or "
            "have acted outside the database. Check before you send it again."
        )

    def _is_callers_choice(self, url: str) -> bool:
        """As with ?next=, by which one form's switch would let any page write."""
        browser, sent_to = self._browser, self.filled.url
        texts = [text for each in self.filled.given.values() for text in each.values]
        for source in (self._handle.page["url"], sent_to):
            query = QueryDict(source.partition("?")[2])
            texts += [text for _, values in query.lists() for text in values]

        def path_of(link: str) -> str:
            return unquote((browser.local(resolve(sent_to, link)) or "").partition("?")[0])

        route = browser.route_of(browser.local(url) or "", self._handle.page["urlconf"])
        if route and route.name in texts:  # redirect() takes a URL name too.
            return True
        return path_of(url) in map(path_of, filter(None, texts))

    def _is_carried_to(self, url: str) -> bool:
        """Whether its values are in that query, as when a search that is posted redirects."""
        query = QueryDict(url.partition("?")[2])
        pairs = ((name, self.filled.given[name].values) for name in self._altered())
        return any(any(values) and query.getlist(name) == values for name, values in pairs)

    def _is_stored(self, observers: "list[_Observer]") -> bool:
        """A view that refuses a form may still write, as to the row of a rate limit."""
        fields = (self.filled.given[name] for name in self._altered())
        typed = [text.strip() for each in fields if each.type in _TYPED for text in each.values]
        stored = "\n".join(text for each in observers for text in each.texts).casefold()
        is_unknown = not typed or any(each.has_unlisted for each in observers)
        return is_unknown or any(text.casefold() in stored for text in typed)

    def _altered(self) -> list[str]:
        fields = self._form.fields
        given = self.filled.given.items()
        return [n for n, each in given if n not in fields or each.values != fields[n].values]

    def _repeats(self, page: Page) -> bool:
        """Whether it is blank, or only the form's own page again."""
        if not (page.forms or page.text):
            return True
        has_form = any(_outline(each.form) == _outline(self._form) for each in page.forms)
        return has_form and (self._before is None or page.text == self._before.text)


@contextmanager
def _without_effects() -> Iterator[None]:
    held = effects.Effects()
    held.hold()
    try:
        with held.collecting():
            yield
    finally:
        held.drop()


@contextmanager
def _as_a_read() -> Iterator[None]:
    """Each site pass in it undoes its own writes. Raises ToolError if one changed rows."""
    guard = Guard(lambda: False, is_async=False)
    try:
        with _without_effects(), guard.watching():
            yield
    finally:
        guard.end()
    guard.verdict()


def _outline(form: HtmlForm) -> tuple[Any, ...]:
    buttons = [(each.action, each.data) for each in form.buttons]
    return form.action, form.method, form.id, list(form.hidden), buttons


def _hidden(form: HtmlForm) -> dict[str, list[str]]:
    """Without those that only repeat what a field shows, as Django's do for a callable default."""
    return {
        name: each
        for name, each in form.hidden.items()
        if name != CSRF_FIELD and not name.startswith("initial-")
    }


def _in_words(field: Field, sent: Any) -> Any:
    if field.type == "file":
        return sent
    if field.choices is None or field.is_tick_box:
        return MASK if is_secret_key(field.name) and any(field.values) else field.value
    labels = [f"{field.choices.get(each, each)} ({each})" for each in field.values if each]
    return labels if field.is_multiple else "".join(labels)


class _Observer:
    """What a view does, apart from what the site's middleware does around it."""

    def __init__(self) -> None:
        self.posted, self.language = Posted(), translation.get_language()
        self.changes: list[str] = []
        self.texts: list[str] = []  # The old and new values.
        self.emptied: set[str] = set()  # The names of fields that had a value.
        self.has_written = False  # Even if it saved a row as it was.
        self.has_mailed = self.has_unlisted = self._has_left_a_trace = False

    @property
    def has_acted(self) -> bool:
        return self.has_written or self.has_mailed or self._has_left_a_trace

    @contextmanager
    def watching(self, request: Any) -> Iterator[None]:
        self.posted, self.language = watch_post(request), translation.get_language()
        mail, traces = effects.mail_count() + effects.composed_count(), _traces(request)
        try:
            with Recorder(records=_counts) as recorder, watcher.listening(self._listen):
                yield
        finally:
            self.has_mailed = effects.mail_count() + effects.composed_count() > mail
        self._has_left_a_trace = _traces(request) != traces
        if not any(each.needs_rollback for each in connections.all(initialized_only=True)):
            changes = recorder.changes()
            self.changes, self.emptied = _summary(changes), _emptied(changes)
            fields = (each for row in changes["rows"] for each in row["fields"])
            self.texts = [f"{each.get('old')} {each.get('new')}" for each in fields]
            self.has_unlisted = bool(changes["unlisted"])
            if isinstance(mask := current_mask(), CallMask) and _sets_a_secret(changes):
                mask.has_issued = True  # The site may store a hash, and show the key itself.

    def _listen(self, statement: watcher.Statement, run: Callable[[], Any]) -> Any:
        result, model = run(), statement.model
        if statement.is_write and not statement.is_for_a_cache and (not model or _counts(model)):
            is_in_vain = statement.verb in ("UPDATE", "DELETE") and statement.cursor.rowcount == 0
            self.has_written |= not is_in_vain
        return result


def _counts(model: Any) -> bool:
    return not (is_bookkeeping(model) or is_log(model))


def _traces(request: Any) -> tuple[str, int]:
    """A wizard keeps its steps in the session, and a task may wait for the commit."""
    hooks = (
        hook
        for connection in connections.all(initialized_only=True)
        for _, hook, _ in connection.run_on_commit
    )
    own = (getattr(hook, "__module__", None) or "" for hook in hooks)
    return request.own_session.dump(), sum(not each.startswith("mcp_tools.") for each in own)


def _sets_a_secret(changes: Changes) -> bool:
    return any(
        each.get("new") and is_secret_field(find_field(row["model"], each["name"]))
        for row in changes["rows"]
        for each in row["fields"]
    )


def _emptied(changes: Changes) -> set[str]:
    return {
        each["name"]
        for row in changes["rows"]
        for each in row["fields"]
        if row["action"] == Action.UPDATED
        and (each.get("removed") or (each.get("old") and not each.get("new")))
    }


def _summary(changes: Changes) -> list[str]:
    """Only counts, as the site may show its user none of those rows' fields."""
    counts = Counter((row["model"], row["action"]) for row in changes["rows"])
    lines = [
        f"{_VERBS[Action(action)]} {count:,} {model_name(label, count)}"
        for (label, action), count in counts.items()
    ]
    labels = (each["model"] for each in changes["unlisted"] if each["count"] != 0)
    return lines + [f"wrote to {model_name(e, 2) if find_model(e) else 'rows'}" for e in labels]
