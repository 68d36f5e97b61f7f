"""A page as a tool's result: in parts if it is long, and with a handle for each form.

A handle names a stored row, which only its own caller can find, and a form's place in that row.
"""

import secrets
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest

from django.conf import settings
from pydantic_core import to_json

from mcp_tools.calls.access import Gate
from mcp_tools.conf import get_settings
from mcp_tools.database.rows import digest
from mcp_tools.exceptions import ToolError
from mcp_tools.models import BrowserState, SpentState
from mcp_tools.pages.browser import Browser, Jar, Reply, labelled
from mcp_tools.pages.reading import Page, ShownForm
from mcp_tools.pages.rules import may_open
from mcp_tools.protocol import JSON
from mcp_tools.schemas.errors import refuse
from mcp_tools.secrets.results import current_mask
from mcp_tools.sources.html_forms import Button, Field, HtmlForm

PART_SIZE = 20_000  # Characters of text, and as many of forms.
MAX_CHOICES = 50  # Of one field, in the part that has the field.
LIFETIME = 86_400
REPLY = "reply:"  # Begins the path of a page that exists only as the reply to a form.
CSRF_FIELD = "csrfmiddlewaretoken"

_GONE = "form: This handle is not one of yours, or has expired. Open the page again."
_USED = "form: This form has been submitted already. Open the page again to send another."
_NEEDS_SCRIPT = "needs JavaScript"


@dataclass
class Handle:
    """A form that a caller was shown."""

    key: str  # That of its row.
    nonce: str  # What is spent by using it.
    page: JSON
    data: JSON

    @classmethod
    def find(cls, owner: str, text: str) -> "Handle":
        """Raises InvalidArguments."""
        name, _, number = text.strip().lower().partition("-")
        page = BrowserState.load(key := _key(owner, name))
        if page is None or number not in page["forms"]:
            raise refuse([_GONE])
        nonce = digest(f"{key} {number}")[:32]
        if SpentState.live().filter(nonce=nonce).exists():
            raise refuse([_USED])
        return cls(key, nonce, page, page["forms"][number])

    @property
    def form(self) -> HtmlForm:
        data = self.data["form"]
        fields = {
            kind: {name: Field(**each) for name, each in data[kind].items()}
            for kind in ("fields", "templates")
        }
        return HtmlForm(**data | fields | {"buttons": [Button(**b) for b in data["buttons"]]})

    @property
    def jar(self) -> Jar | None:
        return Jar(**self.page["jar"]) if "jar" in self.page else None

    def outlast_approval(self) -> None:
        BrowserState.keep(self.key, self.page, _longest_life())

    def spend(self) -> None:
        """In the call's transaction, so that a failure gives it back."""
        if not SpentState.claim(self.nonce, _longest_life()):
            raise refuse([_USED])

    def spend_again(self) -> None:
        """Once that transaction is rolled back."""
        SpentState.claim(self.nonce, _longest_life())


def _longest_life() -> float:
    return LIFETIME + get_settings().APPROVAL_TIMEOUT


def _key(owner: str, name: str) -> str:
    return digest(ascii([owner, name]))


def values_in(form: HtmlForm) -> str:
    """The same for two forms that show the same."""
    return digest(ascii([(each.name, each.values) for each in form.fields.values()]))


def stored_part(browser: Browser, path: str, part: int) -> JSON:
    page = BrowserState.load(_key(browser.owner, path.removeprefix(REPLY)))
    if page is None or "parts" not in page:
        raise ToolError("That reply is not one of yours, or has expired.")
    return _chosen(page["parts"], part)


def _chosen(parts: list[JSON], part: int) -> JSON:
    if part > len(parts):
        raise refuse([f"part: The page has {len(parts)}."])
    return parts[part - 1]


class Presenter:
    """`tools` has the name of the tool that takes the forms of each URL name."""

    def __init__(self, browser: Browser, tools: Mapping[str, str]) -> None:
        self._browser, self._tools = browser, tools
        self._gate = Gate(browser.caller)
        self._name = secrets.token_hex(6)
        self._forms: dict[str, tuple[ShownForm, dict[str, str]]] = {}
        self._left_out: set[str] = set()
        self._targets: dict[str, str | None] = {}

    def result(self, reply: Reply, page: Page, part: int = 1, *, is_reply: bool = False) -> JSON:
        """With `is_reply`, the page cannot be asked for again, so all of it is stored."""
        errors = page.errors() if is_reply else []
        forms = [each for shown in page.forms if (each := self._offer(shown, reply, page))]
        text, mask = page.text, current_mask()
        if mask and len(text) > PART_SIZE:  # Or a secret might be cut in two, and not be found.
            text = mask.text(text)
        path = REPLY + self._name if is_reply else reply.url
        pieces = list(zip_longest(_cut(text), *_in_parts(forms))) or [("", None, None)]
        parts: list[JSON] = []
        for number, (words, own, choices) in enumerate(pieces, 1):
            parts.append({"path": reply.url, "title": page.title, "text": words or ""})
            parts[-1]["forms"] = [*(own or ()), *(choices or ())]
            if len(pieces) > 1:
                parts[-1]["part"] = f"{number} of {len(pieces)}"
            if number < len(pieces):
                parts[-1]["next"] = {"path": path, "part": number + 1}
        result = _chosen(parts, part)
        if reply.messages:
            result["messages"] = labelled(reply.messages)
        if notes := self._notes(page):
            result["not_shown"] = notes
        self._store(reply, page, parts if is_reply else [result], is_reply, errors)
        return result

    def _notes(self, page: Page) -> list[str]:
        notes = [f"A form that {reason}." for reason in sorted(self._left_out)]
        if page.needs_script:
            notes.append("This page seems to need JavaScript, and what that would show is missing.")
        return notes

    def _offer(self, shown: ShownForm, reply: Reply, page: Page) -> JSON | None:
        form = shown.form
        if shown.is_navigation or not (form.fields or form.buttons or form.method == "POST"):
            return None
        if reason := self._obstacle(form, reply):
            self._left_out.add(reason)
            return None
        # For each button, or for the form alone: its tool, or "" if it only opens a page.
        ways: list[Button | HtmlForm] = [*form.buttons] or [form]
        tools = {_place(way): self._tool_for(way, reply) for way in ways}
        usable = {place: tool for place, tool in tools.items() if tool is not None}
        if not usable:
            self._left_out.add("leads to a page which is not open to you")
            return None
        number = str(len(self._forms) + 1)
        self._forms[number] = shown, usable
        described: JSON = {"form": f"{self._name}-{number}"}
        if shown.about and (len(page.forms) > 1 or shown.about.split()[0] not in page.text):
            described["about"] = shown.about
        described |= form.describe()
        if "buttons" in described:
            offered = (each for each in form.buttons if _place(each) in usable)
            described["buttons"] = [each.label for each in offered if not each.is_disabled]
        if not any(usable.values()):
            described["opens"] = (self._browser.local(ways[0].action) or "").partition("?")[0]
        elif all(map(self._is_off, filter(None, usable.values()))):
            described["switched_off"] = True
        return described

    def _obstacle(self, form: HtmlForm, reply: Reply) -> str:
        if any(each.type == "password" for each in form.fields.values()):
            return "asks for a password"
        has_blanks = [""] in form.hidden.values()
        if form.needs_script or (has_blanks and not (form.fields or form.buttons)):
            return _NEEDS_SCRIPT
        checks_csrf = any(path.endswith("CsrfViewMiddleware") for path in settings.MIDDLEWARE)
        if form.method == "POST" and checks_csrf and CSRF_FIELD not in form.hidden:
            url = self._browser.local(form.action)
            route = url and self._browser.route_of(url, reply.urlconf)
            # A script adds its token, or else it is not the site's own, but in a user's text.
            if route and not getattr(route.view, "csrf_exempt", False):
                return _NEEDS_SCRIPT
        return ""

    def _tool_for(self, way: Button | HtmlForm, reply: Reply) -> str | None:
        if (place := _place(way)) not in self._targets:
            url = self._browser.local(way.action)
            route = self._browser.route_of(url, reply.urlconf) if url else None
            if route is None or not may_open(self._browser.caller.registry, route):
                self._targets[place] = None
            else:
                self._targets[place] = self._tools.get(route.name) if way.method == "POST" else ""
        return self._targets[place]

    def _is_off(self, tool: str) -> bool:
        caller = self._browser.caller
        entry = caller.catalog.find(caller.registry, tool)
        return entry is None or bool(self._gate.refusal(entry))

    def _store(
        self, reply: Reply, page: Page, parts: list[JSON], is_reply: bool, errors: list[str]
    ) -> None:
        numbers = {form["form"].partition("-")[2] for each in parts for form in each["forms"]}
        forms: dict[str, JSON] = {}
        for number in numbers:
            shown, tools = self._forms[number]
            form = shown.form
            forms[number] = {"about": shown.about, "tools": tools, "values": values_in(form)}
            if not is_reply and all(tools.values()):  # It will be fetched again.
                form = replace(form, fields={}, templates={})
            forms[number]["form"] = form
        data: JSON = {"url": reply.url, "title": page.title, "is_reply": is_reply, "forms": forms}
        data["urlconf"] = reply.urlconf if isinstance(reply.urlconf, str) else None
        data["errors"] = errors
        if len(parts) > 1:
            mask = current_mask()
            data["parts"] = mask.data(parts) if mask else parts
        if self._browser.is_anonymous:
            data["jar"] = self._browser.jar
        if forms or "parts" in data:
            BrowserState.start(_key(self._browser.owner, self._name), data, LIFETIME)


def _place(way: Button | HtmlForm) -> str:
    return f"{way.method} {way.action}"


def tool_for(handle: Handle, way: Button | HtmlForm) -> str:
    """The tool that pressing a button is a call of, or "" if that only opens a page."""
    if (tool := handle.data["tools"].get(_place(way))) is None:
        raise refuse(["button: It leads to a page that is not open to you."])
    return str(tool)


def _cut(text: str) -> Iterator[str]:
    """At the end of a line, if there is one near."""
    start = 0
    while start < len(text):
        end = start + PART_SIZE
        if end < len(text):
            end = text.rfind("\n", start + PART_SIZE // 2, end) + 1 or end
        yield text[start:end]
        start = end


def _in_parts(forms: list[JSON]) -> tuple[list[list[JSON]], list[list[JSON]]]:
    """The forms of each part, and the choices that are left for each but the first."""
    rest: list[JSON] = []
    for form in forms:
        new = chain.from_iterable(row["fields"] for row in form.get("new_rows", ()))
        for field in chain(form.get("fields", ()), new):
            if len(field.get("choices", ())) > MAX_CHOICES:
                every, count = iter(field["choices"].items()), len(field["choices"])
                field["choices"] = dict(islice(every, MAX_CHOICES))
                field["choices_in_later_parts"] = count - MAX_CHOICES
                while more := dict(islice(every, 10 * MAX_CHOICES)):
                    piece = {"name": field["name"], "more_choices": more}
                    rest.append({"form": form["form"], "fields": [piece]})
    return _packed(chain.from_iterable(map(_split, forms))), [[], *_packed(rest)] if rest else []


def _split(form: JSON) -> Iterator[JSON]:
    if len(groups := _packed(form.get("fields", ()))) <= 1:
        yield form
        return
    yield form | {"fields": groups[0], "continues_in_later_parts": True}
    yield from ({"form": form["form"], "fields": each} for each in groups[1:])


def _packed(items: Iterable[JSON]) -> list[list[JSON]]:
    groups: list[list[JSON]] = []
    room = 0
    for item in items:
        if (size := len(to_json(item))) > room:
            groups.append([])
            room = PART_SIZE
        groups[-1].append(item)
        room -= size
    return groups
