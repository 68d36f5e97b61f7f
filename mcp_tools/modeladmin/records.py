"""view_<model>: one row, as its page shows it."""

from collections.abc import Callable
from typing import Any

from django import forms
from django.contrib.admin.utils import flatten_fieldsets

from mcp_tools.declarations.context import Context
from mcp_tools.declarations.django_forms.relations import key_of
from mcp_tools.declarations.django_forms.schemas import field_schema, widget_of
from mcp_tools.declarations.hints import Hint
from mcp_tools.declarations.instances import rows_of
from mcp_tools.declarations.results import data_result
from mcp_tools.modeladmin.base import AdminTool
from mcp_tools.modeladmin.cells import cell, key_for, plain, related
from mcp_tools.modeladmin.pages import Page, get, open_page
from mcp_tools.modeladmin.rights import Rights
from mcp_tools.modeladmin.secrets import is_secret_field, is_secret_model, is_secret_path
from mcp_tools.protocol import JSON


class ViewTool(AdminTool):
    verb, page = "view", "change"
    hints = Hint.READ_ONLY

    @property
    def summary(self) -> str:
        return f"View one {self.opts.verbose_name}, with all that its page in the admin shows."

    def describe_arguments(self) -> JSON:
        return self.id_schema

    def is_allowed(self, rights: Rights) -> bool:
        return rights.for_some_row(self.admin, "view_or_change")

    def prepare(self, arguments: JSON, context: Context) -> Callable[[], JSON]:
        key = self.id_in(arguments)
        return lambda: data_result(self.read(key, context))

    def read(self, key: Any, context: Context) -> JSON:
        return open_page(context, get(self.url(key)), self._record)

    def _record(self, page: Page) -> JSON:
        return _fields(form_on(page), self.outline.secret_names) | self._rows(inlines_on(page))

    def _rows(self, inlines: dict[str, Any]) -> JSON:
        return {
            name: [self._row(row) for row in inline if row.original is not None]
            for name, inline in inlines.items()
            if not is_secret_model(inline.opts.model)
        }

    def _row(self, row: Any) -> JSON:
        secret_names = self.outline.secret_names_of(row.model_admin)
        return _fields(row, secret_names) | self._rows(nested_in(row))


def form_on(page: Page) -> Any:
    """The AdminForm of an add or change page. Raises ToolError."""
    if "adminform" not in page.context or page.response.status_code != 200:
        raise page.refusal("The admin did not show its form, so this needs a browser.")
    return page.context["adminform"]


def inlines_on(page: Page) -> dict[str, Any]:
    """By the name of each one's argument."""
    inlines = page.context.get("inline_admin_formsets", ())
    return {inline.formset.prefix: inline for inline in inlines}


def nested_in(row: Any) -> dict[str, Any]:
    """The inlines of an inline's row, as django-nested-admin gives them."""
    found = {}
    for inline in getattr(row.form, "inlines", None) or ():
        index_and_name = inline.formset.prefix.removeprefix(f"{row.formset.prefix}-")
        found[index_and_name.partition("-")[2]] = inline
    return found


def names_on(admin_form: Any) -> list[Any]:
    """The fields that are laid out, less an inline's link to its parent."""
    parent = getattr(getattr(admin_form, "formset", None), "fk", None)
    names = flatten_fieldsets(admin_form.fieldsets)
    return [name for name in names if parent is None or name != parent.name]


def _fields(admin_form: Any, secret_names: set[str]) -> JSON:
    form, admin = admin_form.form, admin_form.model_admin
    row = form.instance
    record = {"id": plain(row.pk)}
    for position, name in enumerate(names_on(admin_form), 1):
        field = form.fields.get(name)
        if name in secret_names or is_secret_path(type(row), name) or _is_withheld(form, name):
            continue
        if field is not None and name not in admin_form.readonly_fields:
            value = _initial(form, name)
        else:
            try:
                value = cell(name, row, admin)
            except (AttributeError, ValueError):  # The page shows these as empty too.
                value = None
        record.setdefault(key_for(name, position), value)
    return record


def _is_withheld(form: Any, name: Any) -> bool:
    if (field := form.fields.get(name)) is not None:
        return field.widget.is_hidden or is_secret_field(field)
    # It is read-only for this user, and so the form has dropped its field.
    widget = (form._meta.widgets or {}).get(name)
    return getattr(widget, "input_type", None) == "password"


def _initial(form: Any, name: str) -> Any:
    field = form.fields[name]
    value = form.initial.get(name, field.initial)  # A bound field's has lost its microseconds.
    value = value() if callable(value) else value
    if not isinstance(field, forms.ModelChoiceField):
        return _as_argument(field, value)
    is_many = isinstance(field, forms.ModelMultipleChoiceField)
    if value in (None, ""):
        return [] if is_many else None
    keys = field.prepare_value(value) if is_many else [field.prepare_value(value)]
    choices: Any = field.queryset
    rows = rows_of(choices.filter(**{f"{key_of(field).name}__in": keys}))
    found = [related(field.prepare_value(row), field.label_from_instance(row)) for row in rows]
    if is_many:
        return found
    # The page names only what this user may choose.
    return found[0] if found else {"id": plain(keys[0]), "name": None}


def _as_argument(field: Any, value: Any) -> Any:
    """So that what a result shows can be sent back, also for a field of another package's."""
    widget, shown = widget_of(field), plain(value)
    if value is None:
        return None
    if isinstance(field, forms.MultiValueField) and isinstance(widget, forms.MultiWidget):
        is_whole = isinstance(field, forms.SplitDateTimeField) or isinstance(shown, list)
        return shown if is_whole else plain(widget.decompress(value))
    if isinstance(shown, list | dict) and _takes_text(field):  # Such as a list of tags.
        return plain(widget.format_value(field.prepare_value(value)) or "")
    return shown


def _takes_text(field: Any) -> bool:
    if not isinstance(field, forms.CharField):
        return False
    return "string" in field_schema("", field).get("type", ())
