"""press_<model> and press_on_list_<model>: the buttons that a site has added to a page.

Only the rendered page says which there are, as they differ by user and by row. A link may act on a
GET, so it is a button too, and is followed only when the call runs.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from django.contrib.admin import ModelAdmin
from django.contrib.admin.utils import unquote as unquote_key
from django.core.exceptions import PermissionDenied
from django.template import TemplateDoesNotExist
from django.template.loader import get_template
from django.views.i18n import JavaScriptCatalog

from mcp_tools.calls import effects
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.handlers import Bound, Target
from mcp_tools.exceptions import ToolError
from mcp_tools.modeladmin.actions import actions_of
from mcp_tools.modeladmin.base import AdminTool, tidied
from mcp_tools.modeladmin.editing import errors_on
from mcp_tools.modeladmin.filling import FilledPage
from mcp_tools.modeladmin.forms import PageForm, beyond
from mcp_tools.modeladmin.lists import ListTool
from mcp_tools.modeladmin.pages import Page, get, open_page
from mcp_tools.modeladmin.permissions import Permissions
from mcp_tools.modeladmin.records import form_on, inlines_on
from mcp_tools.modeladmin.saving import Saving
from mcp_tools.modeladmin.steps import (
    LINK,
    STANDARD_PAGES,
    Choice,
    Ending,
    Steps,
    choose,
    follow,
    is_action_menu,
    is_standard,
    last_part,
    match_of,
    told_apart,
    values_in,
)
from mcp_tools.protocol import JSON
from mcp_tools.schemas.errors import refuse
from mcp_tools.secrets.policy import names_a_credential, words_of
from mcp_tools.site import requests
from mcp_tools.sources.html_forms import Button, HtmlForm

_SAVES = {"_save", "_saveasnew", "_addanother", "_continue"}
_ROW_MENU = "CHANGE_FORM-"  # Before the fields of Django 6.1's menu of actions on a row's page.
_PRESSED = "a, button, input[type=submit], input[type=image], select[onchange], template"
_MARKUP = re.compile(r"<(?:a|button|input)\b")
# What these add to an admin is for its history pages, its scripts or its one row, and is no button.
_NO_BUTTONS = ("simple_history.", "solo.", "treebeard.")

_ARGUMENTS: JSON = {
    "button": {"type": "string", "description": "Its label. Leave it out to be told the labels."},
    "values": {
        "type": "object",
        "additionalProperties": True,
        "description": "For a form that follows. If it needs any, it will ask or name them.",
    },
}


class _ButtonTool(AdminTool):
    form_arguments = ["values"]

    def prepare(self, arguments: JSON, context: Context) -> Bound:
        own = tidied({n: each for n, each in arguments.items() if n != "values"}, self.input_schema)
        keys = [self.primary_key(own.get("id"), "id")] if self.page == "change" else []
        press = _Press(self, context, values_in(arguments.get("values"), "values"), "values.")
        if keys and self._may_have_list_buttons:
            with suppress(ToolError, PermissionDenied):  # The row's own page may still open.
                ListTool(self.outline).open({}, context, press.look_in_list, key=keys[0])
        target = open_page(context, get(self.url(*keys)), partial(press.find, own.get("button")))

        def run() -> JSON:
            effects.hold()  # Only pressing it tells whether it can be done with these values.
            return press.take(target).result()

        return Bound(run, arguments, lambda: [Target(self.model, keys)] if keys else [])

    @cached_property
    def action_names(self) -> set[str]:
        return {*actions_of(self.admin)}

    @cached_property
    def _may_have_list_buttons(self) -> bool:
        return _handles_list_buttons(self.admin)


class RowButtonTool(_ButtonTool):
    verb, page = "press", "change"

    @property
    def summary(self) -> str:
        name = self.opts.verbose_name
        return f"Press a button that the site has added to one {name}'s admin page or list row."

    def describe_arguments(self) -> JSON:
        schema = self.id_schema
        return schema | {"properties": schema["properties"] | _ARGUMENTS}

    def is_allowed(self, permissions: Permissions) -> bool:
        return permissions.for_some_row(self.admin, "view_or_change")

    @staticmethod
    def suits(admin: Any) -> bool:
        """Whether the admin has what a button would need: code to handle it, or a template."""
        if any(_further_views(admin)) or _overrides(admin, "response_change"):
            return True
        if _handles_list_buttons(admin) and _has_markup_in_rows(admin):
            return True
        if getattr(admin, "actions_submit_line", None):  # django-unfold's, in its own template.
            return True
        if admin.actions and not all(map(admin.get_action, admin.actions)):  # Not on the list.
            return True
        handlers = ("change_view", "changeform_view", "save_model")
        return _overrides(admin, *handlers) and _has_template(admin, "form")


class ListButtonTool(_ButtonTool):
    verb, page = "press_on_list", "changelist"

    @property
    def summary(self) -> str:
        name = self.opts.verbose_name_plural
        return f"Press a button that the site has added above the admin's list of {name}."

    def describe_arguments(self) -> JSON:
        return {"type": "object", "properties": _ARGUMENTS}

    def is_allowed(self, permissions: Permissions) -> bool:
        return permissions.may_list(self.admin)

    @staticmethod
    def suits(admin: Any) -> bool:
        if getattr(admin, "actions_list", None):  # django-unfold's, in its own template.
            return True
        return _handles_list_buttons(admin) and _has_template(admin, "list")


class _Press(Steps):
    """A button in the row's own form saves the row too, so that is posted as for a change."""

    _tool: _ButtonTool
    _row: FilledPage | None = None
    _in_list: tuple[Page, list[Choice]] | None = None

    def look_in_list(self, page: Page, changelist: Any) -> None:
        """Note the buttons inside the row, on a list that has no other."""
        table = page.document.css_first("#result_list")
        if table is None or len(rows := list(changelist.result_list)) != 1:
            return
        # A column's link may be data, and lead to the button of another row.
        links = [(LINK, b) for b in self.links(page, table) if _names_row(b.action, rows[0].pk)]
        inside = {node.mem_id for node in table.css(_PRESSED)}
        _remove(node for node in page.document.css(_PRESSED) if node.mem_id not in inside)
        self._in_list = page, [*self._buttons(page), *links]

    def find(self, wanted: Any, page: Page) -> requests.Target:
        """The request that pressing it makes. Raises ToolError."""
        if not page.is_html:
            raise page.refusal("The admin did not show its page.")
        _remove(page.document.css(f"#result_list :is({_PRESSED})"))  # Those are one row's.
        own = [*self._buttons(page), *((LINK, b) for b in self.links(page, page.document))]
        listing, in_list = self._in_list or (page, [])
        in_list = [each for each in in_list if _gist(each[1]) not in {_gist(b) for _, b in own}]
        choices = told_apart([*own, *in_list])
        usable = [choice for choice in choices if not self._objection(choice[1])]
        if not (choices if wanted else usable):
            raise ToolError("The site has added no button to this page that you could press.")
        if not wanted:
            labels = ", ".join(repr(button.label) for _, button in usable)
            raise refuse([f"button: Say which to press: {labels}."])
        html, button = choose(choices, wanted, "button")
        if objection := self._objection(button):
            raise ToolError(objection)
        self.names, self.has_pressed = words_of(button.label), True
        if any(form is html and each.action == button.action for form, each in in_list):
            page = listing
        self.referer = page.request.get_full_path()
        if html is LINK:
            return follow(button)
        return self._request(page, html, button)

    def open(self, target: requests.Target) -> Ending | requests.Target:
        if (row := self._row) is None:
            return super().open(target)
        self._row, saving = None, Saving(self._tool.model, row.admin, row.edits)

        @contextmanager
        def during(request: Any) -> Iterator[None]:
            with self.during(request), saving.watching(request):
                yield

        def read(page: Page) -> Ending | requests.Target:
            if is_standard(page) and (problems := errors_on(page, row)):
                raise ToolError("\n- ".join(["The row cannot be saved as it is:", *problems]))
            return self.read(page)

        return open_page(self._context, target, read, during)

    def _request(self, page: Page, html: HtmlForm, button: Button) -> requests.Target:
        if _is_the_rows_form(page, html):
            self._row = FilledPage(page, {})
            del self._row.submission.data["_save"]
            menu = () if "index" in button.data else (_ROW_MENU.rstrip("-"),)
            html = beyond(html, form_on(page).form, [*inlines_on(page), *menu])
            html.fields.pop(f"{_ROW_MENU}action", None)
        elif "cl" in page.context and html.id == "changelist-form":  # No action is being run.
            html = replace(html, fields={n: f for n, f in html.fields.items() if n != "action"})
        form = PageForm(page, html)
        own = {name: self.arguments.pop(name) for name in form.names if name in self.arguments}
        if missing := form.missing(own):
            raise refuse([f"values.{name}: This field is required." for name in missing])
        filled = form.fill(own, button, "values.")
        for name, values in self._row.submission.data.lists() if self._row else ():
            filled.data.setlist(name, values)
        return self.send(form, filled, own, "values.")

    def _buttons(self, page: Page) -> Iterator[Choice]:
        for form in page.forms:
            is_standard_form = _is_the_rows_form(page, form) or is_action_menu(form)
            is_standard_form |= form.id == "changelist-form"
            for button in () if form.needs_script else form.buttons:
                if button.is_disabled:
                    continue
                if self.is_own(page, button.action):
                    yield form, button
                elif button.method != "POST" or not page.is_at(button.action):
                    continue
                elif is_standard_form and "index" in button.data:
                    yield from _row_actions(form, button)
                elif not is_standard_form or button.data.keys() - _SAVES:
                    yield form, button

    def _objection(self, button: Button) -> str:
        """An action's switch and approval must hold, also where a button offers it."""
        names = {last_part(unquote(urlsplit(button.action).path)), *button.data.values()}
        names |= {name.strip("_") for name in button.data}
        if action := min(names & self._tool.action_names, default=""):
            return f"{button.label!r} is the action {action}. Use its own tool, if you have that."
        if any(map(names_a_credential, (button.label, *button.data, *button.data.values()))):
            return f"{button.label!r} is named for a credential, so it needs a browser."
        return ""


def _row_actions(form: HtmlForm, run: Button) -> Iterator[Choice]:
    """Each choice of the menu on a row's page, as a button."""
    menu = form.fields.get(f"{_ROW_MENU}action")
    for name, label in (menu.choices or {}).items() if menu else ():
        if name:
            yield form, replace(run, label=label, data=run.data | {f"{_ROW_MENU}action": name})


def _remove(nodes: Iterable[Any]) -> None:
    for node in reversed(list(nodes)):  # One may be inside another.
        node.decompose()


def _gist(button: Button) -> tuple[str, str]:
    """The same for a button that is both in the list and on the row's page."""
    return button.label, urlsplit(button.action).path


def _names_row(url: str, key: Any) -> bool:
    parts = urlsplit(url)
    match = match_of(unquote(parts.path))
    values = [*match.args, *match.kwargs.values()] if match else []
    values += [value for _, value in parse_qsl(parts.query)]
    return any(str(key) in (str(each), unquote_key(str(each))) for each in values)


def _is_the_rows_form(page: Page, form: HtmlForm) -> bool:
    return "adminform" in page.context and is_standard(page) and form.id.endswith("_form")


def _further_views(admin: Any) -> list[bool]:
    """For each view that it adds and that agents may use, whether its URL can name a row."""
    if not _overrides(admin, "get_urls"):
        return []
    prefix = f"{admin.opts.app_label}_{admin.opts.model_name}_"
    standard = {str(each.pattern) for each in ModelAdmin.get_urls(admin)}
    found = []
    for each in admin.get_urls():
        route, name = str(each.pattern), (getattr(each, "name", "") or "").removeprefix(prefix)
        view = getattr(each, "callback", None)
        if _is_no_button(view) or getattr(view, "view_class", None) is JavaScriptCatalog:
            continue
        if not (route in standard or name in STANDARD_PAGES or names_a_credential(route)):
            found.append(each.pattern.regex.groups > 0 or hasattr(each, "url_patterns"))
    return found


def _is_no_button(view: Any) -> bool:
    """django-reversion's views for one version are reached from its lists of them."""
    module, name = (getattr(view, each, "") or "" for each in ("__module__", "__name__"))
    is_for_a_version = module == "reversion.admin" and name in ("recover_view", "revision_view")
    return is_for_a_version or module.startswith(_NO_BUTTONS)


def _overrides(admin: Any, *names: str) -> bool:
    """Whether it has code of its own for one of these, which could handle a button."""
    return any(
        name in vars(kind) and kind not in ModelAdmin.__mro__ and not _is_no_button(kind)
        for kind in type(admin).__mro__
        for name in names
    )


def _handles_list_buttons(admin: Any) -> bool:
    return bool(_further_views(admin)) or _overrides(admin, "changelist_view")


def _has_markup_in_rows(admin: Any) -> bool:
    """Whether a column's own code has a link or a button in it."""
    columns = (getattr(admin, c, None) if isinstance(c, str) else c for c in admin.list_display)
    texts = (getattr(getattr(each, "__code__", None), "co_consts", ()) for each in columns)
    return any(_MARKUP.search(text) for each in texts for text in each if isinstance(text, str))


def _has_template(admin: Any, page: str) -> bool:
    if getattr(admin, f"change_{page}_template"):
        return True
    names = [f"change_{page}", f"change_{page}_object_tools"] + ["submit_line"] * (page == "form")
    for name in names:
        with suppress(TemplateDoesNotExist):
            get_template(f"admin/{admin.opts.app_label}/{admin.opts.model_name}/{name}.html")
            return True
    return False
