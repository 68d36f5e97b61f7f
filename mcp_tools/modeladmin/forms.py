"""A form on a page that the site has made itself, such as an action's "Are you sure?".

The HTML says what is submitted, and where. If the page's context has the Django form behind it,
that form's fields take their values as in an add, so a date or a relation is written in one way.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from django import forms
from django.contrib.admin.helpers import AdminForm

from mcp_tools.calls.secrets import note_input
from mcp_tools.declarations.context import Context
from mcp_tools.exceptions import ToolError
from mcp_tools.modeladmin.describing import Fields, editable
from mcp_tools.modeladmin.pages import Page
from mcp_tools.modeladmin.secrets import without_masks
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import MissingCapability
from mcp_tools.protocol.schemas import described
from mcp_tools.schemas.forms import (
    MAX_CHOICES,
    choices_in,
    form_schema,
    is_masked,
    text_of,
    widget_of,
)
from mcp_tools.schemas.json_schema import describe_choices, published_input
from mcp_tools.schemas.submissions import Submission, errors_of
from mcp_tools.schemas.values import FILE_SCHEMA
from mcp_tools.secrets.masking import is_hash
from mcp_tools.sources.bound_forms import Posted
from mcp_tools.sources.html_forms import Button, Field, Filled, HtmlForm, words_in

_IN_PARTS = forms.MultiWidget | forms.SelectDateWidget | forms.ClearableFileInput


class PageForm:
    """Its arguments are named by `fields`, which are Django's, and by `controls`, the rest."""

    def __init__(self, page: Page, html: HtmlForm) -> None:
        self.html, self.form = html, _form_behind(page, html)
        self.fields: Fields = {}
        self.controls = dict(html.fields)
        locked = {n for n, each in html.fields.items() if each.is_read_only or each.is_disabled}
        for name, field in editable(self.form.fields if self.form else {}).items():
            if (own := controls_of(self.form[name], html.fields)) and not own & locked:
                self.fields[name] = field
                self.controls = {n: each for n, each in self.controls.items() if n not in own}

    @property
    def names(self) -> list[str]:
        return [*self.fields, *self.controls]

    def missing(self, arguments: JSON) -> list[str]:
        """The required fields that are empty, and have no argument."""
        empty = [
            name
            for name, field in self.fields.items()
            if field.required and self.form[name].initial in (None, "") and self._is_blank(name)
        ]
        empty += [
            name
            for name, each in self.controls.items()
            if each.is_required and not (any(each.values) or each.is_disabled or each.is_read_only)
        ]
        return [name for name in empty if name not in arguments]

    def fill(self, arguments: JSON, button: Button, path: str = "") -> Filled:
        """Raises InvalidArguments."""
        for name in arguments.keys() & self.names:
            note_input(name, arguments[name], is_password=self._is_password(name))
        submission = Submission()
        plain = {n: each for n, each in arguments.items() if n in self.controls or self._is_row(n)}
        typed = {name: each for name, each in arguments.items() if name not in plain}
        typed = without_masks(typed, self.form, self.fields, submission, path)
        given = submission.tidy(typed, self.fields, {name: {} for name in self.controls}, path)
        submission.problems += [
            f"{path}{name}: This field cannot be blank. Leave it out to keep its value."
            for name in typed
            if name in self.fields and name not in given and not self._is_blank(name)
        ]
        submission.check()
        filled = self.html.fill(plain, button, path)
        if self.fields:
            submission.data, submission.files = filled.data, filled.files
            for name in self.fields.keys() - given.keys():
                self._keep(name, submission)
            submission.fill([self.form[name] for name in given], given, path)
            submission.check()
        return filled

    def keep_spaces(self, arguments: JSON, bound: Any) -> None:
        """The view's form would strip a stored text that is to be kept, and then save that."""
        if isinstance(bound, forms.BaseForm) and self.fields and bound.prefix == self.form.prefix:
            for name in self.fields.keys() & bound.fields.keys():
                is_kept = name not in arguments or arguments[name] == self.form[name].initial
                if is_kept and isinstance(field := bound.fields[name], forms.CharField):
                    field.strip = False

    def errors(self, posted: Posted, arguments: JSON, path: str = "") -> list[str]:
        """What the view found wrong, whether or not it shows that."""
        for form in posted.forms.values() if self.fields else ():
            is_ours = isinstance(form, forms.BaseForm) and form.fields.keys() >= self.fields.keys()
            if is_ours and form.prefix == self.form.prefix and form.errors:
                return list(errors_of(form, arguments, path))
        problems = posted.errors([*self.html.fields, *self.html.hidden, *arguments])
        return [path + each if each.partition(": ")[0] in self.names else each for each in problems]

    def unread(self, posted: Posted, arguments: JSON) -> list[str]:
        """The arguments that the view never looked at."""
        found = []
        for name in arguments:
            own = controls_of(self.form[name], self.html.fields) if name in self.fields else {name}
            if len(posted.ignored(own)) == len(own):
                found.append(name)
        return found

    def schema(self, given: JSON) -> JSON:
        """For the arguments that are still open, with each relation's choices if they are few."""
        fields = {name: each for name, each in self.fields.items() if name not in given}
        schema = published_input(form_schema(fields, is_new=True))
        properties = schema.setdefault("properties", {})
        for name, each in fields.items():
            rows = getattr(each, "queryset", None)
            if rows is not None and not rows[MAX_CHOICES:].exists():
                properties[name] = _choice_schema(choices_in(each), "items" in properties[name])
        for name, control in self.controls.items():
            if not (name in given or control.is_disabled or control.is_read_only):
                properties[name] = _control_schema(control)
        return schema | {"required": self.missing(given)}

    def _keep(self, name: str, submission: Submission) -> None:
        """HTML leaves out a stored password, and rounds a time."""
        field = self.fields[name]
        initial = self.form.initial.get(name, field.initial)
        if initial and not (
            callable(initial) or is_hash(initial) or field.widget.needs_multipart_form
        ):
            submission.show(self.form[name], initial)

    def _is_password(self, name: str) -> bool:
        if name in self.fields:
            return is_masked(self.fields[name])
        return self.controls[name].type == "password"

    def _is_blank(self, name: str) -> bool:
        own = controls_of(self.form[name], self.html.fields)
        return not any(value for each in own for value in self.html.fields[each].values)

    def _is_row(self, name: str) -> bool:
        """Whether it may be a field of a row that is to be added to a formset."""
        return name not in self.fields and bool(self.html.templates and re.search(r"-\d+-", name))


def controls_of(bound: Any, names: Iterable[str]) -> set[str]:
    """Those among the names of a page's controls that make up a Django field."""
    own = {bound.html_name}
    if isinstance(widget_of(bound.field), _IN_PARTS):
        others = {each.html_name for each in bound.form}
        starts = (f"{bound.html_name}_", f"{bound.html_name}-")
        own |= {name for name in names if name.startswith(starts) and name not in others}
    return own.intersection(names)


def beyond(html: HtmlForm, form: Any, prefixes: Iterable[str]) -> HtmlForm:
    """What a template has added to a Django form, and to the formsets with these prefixes."""
    names, starts = [*html.fields, *html.hidden], tuple(f"{each}-" for each in prefixes)
    known = {name for bound in form for name in controls_of(bound, names)}
    known |= {name for name in names if name.removeprefix("initial-").startswith(starts)}
    known |= {bound.html_initial_name for bound in form}
    fields = {name: each for name, each in html.fields.items() if name not in known}
    hidden = {name: each for name, each in html.hidden.items() if name not in known}
    return replace(html, fields=fields, hidden=hidden, templates={})


def ask(page: Page, schema: JSON, path: str, context: Context) -> JSON:
    """The user's values. If they cannot be asked, the error tells the model what to send."""
    where = f", inside {path.rstrip('.')}" if path else ""
    needs = f"Nothing was done. Call it again with these arguments too{where}: {json.dumps(schema)}"
    # The protocol forbids asking for a secret in a form.
    if any(each.get("format") == "password" for each in schema["properties"].values()):
        raise ToolError(needs)
    try:
        answer = context.ask(_title_of(page) or "The admin needs this.", schema)
    except (MissingCapability, ToolError, TypeError):  # The client or the form does not allow it.
        raise ToolError(needs) from None
    if not answer.accepted:
        raise ToolError("The user did not fill in the form, so nothing was done.")
    return dict(answer.data)


def _title_of(page: Page) -> str:
    heading = page.document.css_first("#content h1, main h1")
    return text_of(page.context.get("title") or (words_in(heading) if heading else ""))


def _form_behind(page: Page, html: HtmlForm) -> Any:
    values = [each.form if isinstance(each, AdminForm) else each for each in page.context.values()]
    found = {
        id(form): form
        for form in values
        if isinstance(form, forms.BaseForm) and any(controls_of(each, html.fields) for each in form)
    }
    return next(iter(found.values())) if len(found) == 1 else None


def _choice_schema(choices: dict[Any, str], is_multiple: bool) -> JSON:
    choices = {str(value): label for value, label in choices.items() if value != ""}
    one = {"type": "string", "enum": list(choices)}
    schema = {"type": "array", "items": one} if is_multiple else one
    return described(schema, describe_choices(choices))


def _control_schema(control: Field) -> JSON:
    schema: JSON = {"type": "string"}
    if control.is_tick_box:
        schema = {"type": "boolean", "default": control.value}
    elif control.type == "file":
        schema = dict(FILE_SCHEMA)
    elif control.type == "password":
        schema["format"] = "password"
    elif control.choices and len(control.choices) <= MAX_CHOICES and not control.is_looked_up:
        schema = _choice_schema(control.choices, control.is_multiple)
    elif control.is_multiple:
        schema = {"type": "array", "items": schema}
    note = schema.pop("description", "")
    return described(schema, control.label and f"{control.label}.", control.help, note)
