"""The page that an action shows before it acts, when that page has a Django form."""

import json
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME, AdminForm
from django.forms import BaseForm

from mcp_tools.declarations.context import Context
from mcp_tools.exceptions import ToolError
from mcp_tools.modeladmin.describing import Fields, editable
from mcp_tools.modeladmin.pages import Page
from mcp_tools.modeladmin.secrets import without_masks
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import MissingCapability
from mcp_tools.protocol.schemas import described
from mcp_tools.schemas.errors import refuse
from mcp_tools.schemas.forms import (
    MAX_CHOICES,
    choices_in,
    form_schema,
    is_masked,
    text_of,
)
from mcp_tools.schemas.json_schema import describe_choices, published_input
from mcp_tools.schemas.submissions import Submission, errors_of

NEEDS_BROWSER = "This action needs a browser, so it was not done."

_ADMINS_OWN = {ACTION_CHECKBOX_NAME, "_popup", "_save", "action", "index", "select_across"}
_TARGET_NAMES = ("form_url", "export_url")  # Django's own, and django-import-export's.
_WAY_OUT = re.compile(r"_*(cancel|back|abort|preview|csrf)")


@dataclass
class Step:
    """What to post to an action next."""

    submission: Submission
    buttons: dict[str, str]
    fields: set[str] = field(default_factory=set)  # The action must read some of these.
    given: JSON = field(default_factory=dict)
    doomed: JSON | None = None
    path: str | None = None  # If its page posts to another of the admin's views.


def fill_form(
    page: Page, previous: Step, arguments: JSON, list_fields: set[str], context: Context
) -> Step:
    """The step that submits the page's form, filled in from `arguments`, which it empties.

    `list_fields` are the fields beside the list's action menu.
    """
    form = _only_form_on(page)
    names = {bound.html_name for bound in form} - _ADMINS_OWN
    if previous.fields and previous.fields == names:  # It is back on the same page.
        if form.is_bound and form.errors:
            raise refuse(list(errors_of(form, previous.given)))
        page.check()
        raise ToolError(NEEDS_BROWSER)
    # A key that the action looked for and did not find is taken to be the page's button.
    posted = page.request.POST
    sought = posted.reads.keys - posted.keys() - _ADMINS_OWN - list_fields
    buttons = {
        name for name in sought if not _WAY_OUT.match(name) and not name.startswith(tuple(names))
    }
    path = _target_of(page)
    if path is None and (len(buttons) > 1 or not (sought or form.is_bound)):
        raise ToolError(NEEDS_BROWSER)
    form.is_bound = False  # So that it shows its initial values.
    fields = editable({n: each for n, each in form.fields.items() if n not in _ADMINS_OWN})
    submission = Submission()
    given = submission.tidy(without_masks(arguments, form, fields, submission), fields)
    submission.check()
    arguments.clear()
    missing = {
        name: each
        for name, each in fields.items()
        if each.required and name not in given and form[name].initial in (None, "")
    }
    if missing:
        others = {name: each for name, each in fields.items() if name not in given}
        given |= submission.tidy(_ask(page, others, missing, context), fields)
    submission.fill(form, given)
    submission.check()
    pressed = {} if path else dict.fromkeys(buttons, "yes")
    return Step(submission, pressed, names, given, path=path or previous.path)


def _only_form_on(page: Page) -> Any:
    values = [each.form if isinstance(each, AdminForm) else each for each in page.context.values()]
    forms = {id(each): each for each in values if isinstance(each, BaseForm)}
    if len(forms) != 1 or "cl" in page.context:
        page.check()
        raise ToolError(NEEDS_BROWSER)
    (form,) = forms.values()
    return form


def _target_of(page: Page) -> str | None:
    """The view below the list to which the form posts, if the context names one."""
    for name in _TARGET_NAMES:
        url = urlsplit(str(page.context.get(name) or ""))
        path = unquote(url.path)
        if not url.netloc and path.startswith(page.request.path) and path != page.request.path:
            return path
    return None


def _ask(page: Page, fields: Fields, missing: Fields, context: Context) -> JSON:
    schema = published_input(form_schema(fields, is_new=True))
    schema["required"] = list(missing)
    for name, each in fields.items():
        rows = getattr(each, "queryset", None)
        if rows is not None and not rows[MAX_CHOICES:].exists():
            choices = choices_in(each)
            one = {"type": "string", "enum": list(choices)}
            is_many = "items" in schema["properties"][name]
            node = {"type": "array", "items": one} if is_many else one
            schema["properties"][name] = described(node, describe_choices(choices))
    needs = f"The action was not done. Call it again with these arguments too: {json.dumps(schema)}"
    if any(map(is_masked, fields.values())):  # The protocol forbids asking for a secret in a form.
        raise ToolError(needs)
    try:
        answer = context.ask(text_of(page.context.get("title") or "The action needs this."), schema)
    except (MissingCapability, ToolError, TypeError):  # The client or the form does not allow it.
        raise ToolError(needs) from None
    if not answer.accepted:
        raise ToolError("The user did not fill in the action's form, so nothing was done.")
    return dict(answer.data)
