"""The pages that an action or a button leads to, each filled in and submitted until it is done.

It goes only to the further views of the tool's own admin. The standard ones have tools of their
own, whose switches and approvals must hold.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urldefrag, urlsplit

from django.contrib import messages
from django.urls import Resolver404, ResolverMatch, get_script_prefix, resolve
from django.utils.translation import gettext
from django.views.generic import RedirectView

from mcp_tools.calls import batches
from mcp_tools.calls.secrets import note_input
from mcp_tools.changes.data import LOG_ENTRY
from mcp_tools.declarations.context import Context
from mcp_tools.exceptions import ToolError
from mcp_tools.files import ReturnedFile
from mcp_tools.modeladmin.base import AdminTool, result_of, tidied
from mcp_tools.modeladmin.forms import PageForm, ask
from mcp_tools.modeladmin.pages import Page, get, open_page, post
from mcp_tools.modeladmin.secrets import secrets_out_of_reach
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import quoted
from mcp_tools.schemas.errors import Misfit, refuse, unknown_argument
from mcp_tools.schemas.results import text_result
from mcp_tools.secrets.policy import names_a_credential, words_of
from mcp_tools.site.requests import Target
from mcp_tools.sources.bound_forms import Posted, watch_post
from mcp_tools.sources.html_forms import Button, Filled, HtmlForm, parse, words_in
from mcp_tools.sources.html_forms import resolve as join

MAX_STEPS = 8
MAX_LINKS = 50  # That are offered at once, from a table.
MAX_TEXT = 2_000  # Of a page's words, in a result or an error.

BUTTON, THEN = "button", "then"
NEEDS_BROWSER = "This needs a browser, so it was not done."
NO_CHANGE = "No row was changed, and no mail was sent."
FURTHER_FORM = f"A further form followed, and was not submitted. Its values would go in `{THEN}`."
WAS_TRIED = (
    "Only trying it could tell. Its mail and its changes to rows were undone, but anything that "
    "it did outside the database stays, so check that before you repeat it."
)
STANDARD_PAGES = ("changelist", "add", "change", "delete", "history")

_WAYS_OUT = ("Cancel", "Back", "Go back", "Abort", "Preview", "No", "No, take me back")

Choice = tuple[HtmlForm, Button]
LINK = HtmlForm("", "GET")  # In place of the form, for a button that is a link.


@dataclass
class Ending:
    data: JSON
    notes: list[str] = field(default_factory=list)
    file: JSON | None = None

    def result(self) -> JSON:
        if self.file is None:
            return result_of(self.data, self.notes)
        said = self.data["messages"]
        return {"content": [self.file, *(text_result("\n".join(said))["content"] if said else ())]}


class _Sent(NamedTuple):
    form: PageForm
    arguments: JSON
    path: str


class Steps:
    """One call's way through the pages.

    `arguments` are for the first form: its fields, its `button`, and in `then` those for the next.
    `path` is where they stand among the tool's own.
    """

    is_deletion = False  # Django's own, which takes a user's tokens too, and logs whatever it did.
    may_go_on = True  # If not, no redirect leads to a step that is still to take.

    def __init__(self, tool: AdminTool, context: Context, arguments: JSON, path: str = "") -> None:
        self._tool, self._context, self._home = tool, context, tool.list_url
        self.arguments, self._path = dict(arguments), path
        self.names = words_of(tool.verb)  # What was asked for, so that "Cancel" may be meant.
        self.has_pressed = False
        self.referer = quote(self._home)
        self._visited: set[str] = set()
        self._changed: set[str] = set()
        self._session: dict[str, Any] = {}
        self._messages: list[Any] = []
        self._has_mailed = False
        self._has_acted = False  # Since the last form was submitted.
        self._outline: Any = None  # Of that form.
        self._sent: _Sent | None = None  # What the next request submits.
        self._posted = Posted()

    def take(self, target: Target) -> Ending:
        for _ in range(MAX_STEPS):
            if isinstance(outcome := self.open(target), Ending):
                return outcome
            target = outcome
        raise ToolError(NEEDS_BROWSER)

    def open(self, target: Target) -> Ending | Target:
        return open_page(self._context, target, self.read, self.during, acts=not self.is_deletion)

    @contextmanager
    def during(self, request: Any) -> Iterator[None]:
        """Pages may hand things on in the session, and each request of a call has a new one."""
        session = getattr(request, "session", {})
        # This also loads it, before its table is closed.
        session.update({key: each for key, each in self._session.items() if key not in session})
        session.keys()
        if self._sent:
            self._posted = watch_post(request)
            self._posted.adjust = partial(self._sent.form.keep_spaces, self._sent.arguments)
        # Many a button's view ends by redirecting to it.
        request.META["HTTP_REFERER"] = request.build_absolute_uri(self.referer)
        vars(request).pop("headers", None)
        with nullcontext() if self.is_deletion else secrets_out_of_reach():
            yield
        self._session = dict(session.items())

    def read(self, page: Page) -> Ending | Target:
        self._add_up(page)
        self._check_sent(page)
        if (url := page.redirect) and not self._is_result(page):
            if self.may_go_on and self.is_own(page, url._replace(path=quote(url.path)).geturl()):
                return get(url.path, url.query)
            if self.may_go_on or not page.has_saved:
                page.check()
                raise ToolError(f"{NEEDS_BROWSER} It goes on at {page.response['Location']}")
        if not page.is_html:
            return self._end(page)
        choices = self._choices(page)
        if self._outline:
            again = any(_outline(form) == self._outline for form, _ in choices)
            if self._has_acted and (again or not choices or not self.arguments):
                return self._end(page, has_more=bool(choices and not again))
            if again or not choices:
                page.check()
                said = " ".join([*page.said(), _text_of(page)])
                raise ToolError(f"The admin did nothing with the form. {said}".strip())
        if not choices:
            page.check()
            return self._pick_a_link(page)
        return self._submit(page, choices, may_ask=True)

    def start_at(self, page: Page) -> Target:
        """For a page that was opened to validate the call, when nobody is asked anything."""
        self._visited.add(page.request.path)
        self.referer = page.request.get_full_path()
        if not (choices := [each for each in self._choices(page) if page.is_at(each[1].action)]):
            raise page.refusal("The admin showed no form to submit, so this needs a browser.")
        return self._submit(page, choices, may_ask=False)

    def send(self, form: PageForm, filled: Filled, arguments: JSON, path: str) -> Target:
        """The request that submits it."""
        self.has_pressed, url = True, urlsplit(filled.url)
        if filled.method == "GET":
            return get(unquote(url.path), filled.data.urlencode())
        self._sent = _Sent(form, arguments, path)
        return post(unquote(url.path), filled.data, filled.files, url.query)

    def is_own(self, page: Page, url: str) -> bool:
        """Whether it leads to one of the admin's further views, and one that agents may use."""
        path = unquote(urlsplit(url).path)
        if not (page.is_local(url) and path.startswith(self._home) and (match := match_of(path))):
            return False
        prefix = f"{self._tool.opts.app_label}_{self._tool.opts.model_name}_"
        name = (match.url_name or "").removeprefix(prefix)
        if name in STANDARD_PAGES or getattr(match.func, "view_class", None) is RedirectView:
            return False
        is_closed = any(map(names_a_credential, (name, last_part(path))))
        return not is_closed or names_a_credential(self._tool.verb)

    def links(self, page: Page, within: Any) -> Iterator[Button]:
        """Those in a part of the page that lead to the admin's further views."""
        base = page.base
        # A menu that goes where its choice says is a list of links.
        for node in within.css("a[href], select[onchange*=location] option[value], template"):
            if node.tag == "template":  # A script shows it, as for django-unfold's menus.
                yield from self.links(page, parse(node.html.replace("<template", "<div", 1)))
                continue
            link = node.attributes["href" if node.tag == "a" else "value"] or ""
            url = urldefrag(join(base, link)).url
            # A link with a host may be data, as the one beside a URLField is.
            if not urlsplit(url).netloc and self.is_own(page, url) and not page.is_at(url):
                yield Button(words_in(node) or last_part(urlsplit(url).path), url, "GET")

    def check_all_used(self, *notes: str) -> None:
        if unused := [name for name, value in self.arguments.items() if value is not None]:
            known = () if self._path else self._tool.input_schema["properties"]
            raise refuse([*(self._path + unknown_argument((n,), known) for n in unused), *notes])

    def _add_up(self, page: Page) -> None:
        """From here on, the page stands for those before it too."""
        says_so = any(each.level == messages.SUCCESS for each in page.messages)
        self._has_acted |= page.has_saved or page.has_mailed or says_so
        self._changed |= page.changed
        page.has_saved = bool(self._changed)
        self._has_mailed = page.has_mailed = self._has_mailed or page.has_mailed
        self._messages = page.messages = [*self._messages, *page.messages]
        self._visited.add(page.request.path)
        if page.is_html:
            self.referer = page.request.get_full_path()

    def _check_sent(self, page: Page) -> None:
        sent, self._sent = self._sent, None
        if sent is None:
            return
        if problems := sent.form.errors(self._posted, sent.arguments, sent.path):
            raise refuse(problems + page.said(messages.ERROR))
        # A page that comes back may have failed before it came to them, and will say so.
        if not (page.is_html or page.has_error) and (
            unread := sent.form.unread(self._posted, sent.arguments)
        ):
            problems = [f"{sent.path}{name}: The admin ignores this field." for name in unread]
            raise refuse([*problems, WAS_TRIED])

    def _end(self, page: Page, *, has_more: bool = False) -> Ending:
        self.check_all_used(WAS_TRIED)
        warnings = page.warnings(has_saved=page.has_saved, has_mailed=page.has_mailed)
        if warnings and batches.is_in_batch():  # That is how an action says that it skipped rows.
            raise page.refusal("")
        ending = Ending({"messages": page.report()}, warnings if page.has_error else [])
        if page.is_html:
            ending.data |= {"text": text} if (text := _text_of(page)) else {}
            ending.notes += [FURTHER_FORM] if has_more else []
        elif page.response.status_code == 200:
            ending.file = ReturnedFile(page.response, self._context.request).block()
        # Of an admin with no rows, its history may be the only sign that it saved something.
        changed = self._changed - {LOG_ENTRY} if self._tool.model else self._changed
        if self.has_pressed and not (changed or page.has_mailed):
            ending.notes.append(NO_CHANGE)
        return ending

    def _is_result(self, page: Page) -> bool:
        """Whether its redirect leads to a list or a row, and not to a step that is left to take."""
        url = page.redirect
        if not (url and page.is_local(url.geturl()) and (match := match_of(url.path))):
            return False
        name = match.url_name or ""
        if hasattr(match.func, "model_admin") and name.endswith(("_changelist", "_change")):
            return True
        is_index = "admin" in match.app_names and name in ("index", "app_list")
        return is_index or url.path == self._home

    def _choices(self, page: Page) -> list[Choice]:
        """Each button that would go on, with its form. That leaves out such as "Log out"."""
        if is_standard(page):
            return []
        return [
            (form, button)
            for form in page.forms
            if not (form.needs_script or is_action_menu(form))
            for button in form.buttons
            if button.method == "POST" and not button.is_disabled
            if self._may_post_to(page, button.action) and not self._is_way_out(button)
        ]

    def _may_post_to(self, page: Page, url: str) -> bool:
        is_back = page.is_local(url) and unquote(urlsplit(url).path) in self._visited
        return is_back or self.is_own(page, url)

    def _is_way_out(self, button: Button) -> bool:
        for word in _WAYS_OUT:
            spellings = {word.casefold(), gettext(word).casefold()}
            names = {each.strip("_").casefold() for each in (button.label, *button.data)}
            if names & spellings and word.casefold() not in self.names:
                return True
        return False

    def _pick_a_link(self, page: Page) -> Target:
        """From a table of them, such as django-reversion's of deleted rows. None is guessed."""
        rows = () if is_standard(page) else page.document.css("#content tbody tr")
        choices = [
            (LINK, replace(button, label=" ".join(filter(None, map(words_in, row.css("th, td"))))))
            for row in rows
            if len(links := [*self.links(page, row)]) == 1
            for button in links
        ]
        if self._has_acted or not (choices := told_apart(choices)):
            raise ToolError(NEEDS_BROWSER)
        name = self._path + BUTTON
        if not (wanted := self.arguments.pop(BUTTON, None)):
            if len(choices) > MAX_LINKS:
                advice = "Send part of a row's text, to be told the labels that have it."
                raise refuse([f"{name}: There are {len(choices):,} to choose from. {advice}"])
            wanted = self._ask_which(page, choices)
        near = [each for each in choices if str(wanted).casefold() in each[1].label.casefold()]
        return follow(choose(near or choices, wanted, name)[1])

    def _ask_which(self, page: Page, choices: list[Choice]) -> Any:
        labels = [button.label for _, button in choices]
        schema = {"type": "object", "properties": {BUTTON: {"type": "string", "enum": labels}}}
        return ask(page, schema | {"required": [BUTTON]}, self._path, self._context)[BUTTON]

    def _submit(self, page: Page, choices: list[Choice], *, may_ask: bool) -> Target:
        arguments, path = self.arguments, self._path
        has_field = any(BUTTON in form.fields for form, _ in choices)
        wanted = None if has_field else arguments.pop(BUTTON, None)
        # After something was done, a lone button may as well be "Undo" as "Yes".
        is_doubtful = self._has_acted and not arguments and not any(f.fields for f, _ in choices)
        if not wanted and (is_doubtful or (wanted := _default(choices)) is None):
            if not may_ask:
                labels = ", ".join(button.label for _, button in choices)
                raise refuse([f"{path}{BUTTON}: Say which to press: {labels}."])
            wanted = self._ask_which(page, choices)
        html, button = choose(choices, wanted, f"{path}{BUTTON}")
        form = PageForm(page, html)
        later = {} if THEN in form.names else values_in(arguments.pop(THEN, None), path + THEN)
        filled = form.fill(arguments, button, path)  # Its faults come before any question.
        if missing := form.missing(arguments):
            if not may_ask:
                raise refuse([f"{path}{name}: This field is required." for name in missing])
            arguments |= ask(page, form.schema(arguments), path, self._context)
            filled = form.fill(arguments, button, path)
        self._outline, self._has_acted = _outline(html), False
        self.arguments, self._path = later, f"{path}{THEN}."
        return self.send(form, filled, arguments, path)


def choose(choices: list[Choice], wanted: Any, name: str) -> Choice:
    """By its label, name or value. Raises InvalidArguments."""
    try:
        found = HtmlForm("", "", buttons=[button for _, button in choices]).button(str(wanted))
    except Misfit as misfit:
        # Or the only other button would read as the one to press instead.
        problem = f"{quoted(str(wanted))} is not one of your buttons here now. {misfit}"
        raise refuse([f"{name}: {problem}"]) from None
    note_input(BUTTON, wanted)
    return next(choice for choice in choices if choice[1] is found)


def follow(link: Button) -> Target:
    url = urlsplit(link.action)
    return get(unquote(url.path), url.query)


def told_apart(choices: list[Choice]) -> list[Choice]:
    """A page may repeat its buttons, or give several the same label."""
    found = {(b.label, b.action, repr([b.data, f.hidden])): (f, b) for f, b in choices}.values()
    counts = Counter(button.label for _, button in found)
    return [
        (form, replace(b, label=f"{b.label} ({number})") if counts[b.label] > 1 else b)
        for number, (form, b) in enumerate(found, 1)
    ]


def values_in(value: Any, name: str) -> JSON:
    """An argument that holds a form's values. Raises InvalidArguments."""
    anything = {"type": "object", "additionalProperties": True}
    schema = {"type": "object", "properties": {name: anything}}
    values = tidied({name: value}, schema).get(name) or {}
    if not isinstance(values, dict):
        raise refuse([f"{name}: Input should be an object."])
    return values


def is_standard(page: Page) -> bool:
    """Whether it is Django's own list, or its page for a row."""
    is_a_rows = (page.request.resolver_match.url_name or "").endswith(("_add", "_change"))
    return "cl" in page.context or (is_a_rows and "inline_admin_formsets" in page.context)


def is_action_menu(form: HtmlForm) -> bool:
    has_menu = any(name.rpartition("-")[2] == "action" for name in form.fields)
    return has_menu and any("index" in button.data for button in form.buttons)


def last_part(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]


def _default(choices: list[Choice]) -> str | None:
    """The label of the only button that there is to press, or else of the admin's Save."""
    buttons = [button for _, button in choices]
    saves = [each for each in buttons if "_save" in each.data]
    for some in (buttons, saves):
        if len({(each.action, *each.data.items()) for each in some}) == 1:
            return some[0].label
    return None


def _outline(form: HtmlForm) -> Any:
    """The same for a form that is shown again, whatever its values."""
    return [*form.fields], [each.data for each in form.buttons], urlsplit(form.action).path


def match_of(path: str) -> ResolverMatch | None:
    try:
        return resolve("/" + path.removeprefix(get_script_prefix()))
    except Resolver404:
        return None


def _text_of(page: Page) -> str:
    if is_standard(page):
        return ""
    nodes = (page.document.css_first(each) for each in ("#content", "main", "body"))
    text = words_in(next(node for node in nodes if node))
    return text if len(text) <= MAX_TEXT else f"{text[:MAX_TEXT].rpartition(' ')[0]}… (cut short)"
