"""view_<model>: one row as its page shows it, with each field or column as plain JSON data."""

import datetime
import math
from collections.abc import Container, Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from django import forms
from django.contrib.admin.utils import flatten_fieldsets, lookup_field
from django.core.exceptions import ObjectDoesNotExist
from django.db.models import FileField, Manager, Model, Q, QuerySet
from django.db.models.fields.files import FieldFile
from django.utils import timezone
from django.utils.duration import duration_iso_string
from django.utils.encoding import escape_uri_path

from mcp_tools.declarations.context import Context
from mcp_tools.declarations.handlers import Bound
from mcp_tools.declarations.tools import Hint
from mcp_tools.modeladmin.base import AdminTool, has_legend
from mcp_tools.modeladmin.forms import PageForm
from mcp_tools.modeladmin.pages import Page, absolute, get, inside_site, open_page, url_of
from mcp_tools.modeladmin.permissions import Permissions
from mcp_tools.modeladmin.secrets import is_secret_input
from mcp_tools.protocol import JSON
from mcp_tools.protocol.numbers import decode
from mcp_tools.schemas.forms import choices_in, field_schema, text_of, widget_of
from mcp_tools.schemas.results import data_result, rows_of
from mcp_tools.schemas.submissions import column_of, key_of, label_of
from mcp_tools.schemas.values import is_same_json
from mcp_tools.secrets.masking import MASK, is_hash
from mcp_tools.secrets.policy import is_secret_model, is_secret_path
from mcp_tools.secrets.results import masked
from mcp_tools.site.passes import SitePass

PAGE_URL = "admin_url"


class ViewTool(AdminTool):
    verb, page = "view", "change"
    hints = Hint.READ_ONLY

    @property
    def summary(self) -> str:
        return f"View one {self.opts.verbose_name}, with all that its page in the admin shows."

    @property
    def description(self) -> str:
        return self.with_legend(self.outline.shown_names)

    def describe_arguments(self) -> JSON:
        return self.id_schema

    def is_allowed(self, permissions: Permissions) -> bool:
        return permissions.for_some_row(self.admin, "view_or_change")

    def prepare(self, arguments: JSON, context: Context) -> Bound:
        key = self.id_in(arguments)
        return Bound(lambda: data_result(self.read(key, context)), arguments)

    def rows_reached(self, context: Context, condition: Q, shows_names: bool) -> list[Any]:
        """Those that meet the condition, and that the caller may view. A page shows their names."""

        def work(site_pass: SitePass[Any]) -> list[Any]:
            request, admin = site_pass.request, self.admin
            rows = admin.get_queryset(request).filter(condition)
            return [row for row in rows if admin.has_view_or_change_permission(request, row)]

        return inside_site(context, get(url_of(self.admin.admin_site, "index")), work)

    def read(self, key: Any, context: Context) -> JSON:
        def read(page: Page) -> JSON:
            if is_replaced(page):
                return {"id": plain(key)} | values_on(page, self.model)
            return record_on(page)

        return open_page(context, get(self.url(key)), read)


def is_replaced(page: Page) -> bool:
    """Whether the site shows a page of its own, in place of the one for a row."""
    return page.is_html and "adminform" not in page.context


def values_on(page: Page, model: Any = None) -> JSON:
    """What the forms of a page that the site has replaced show, as they would take it."""
    record: JSON = {}
    for html in page.forms:
        if html.method != "POST" or not page.is_at(html.action):
            continue
        shown = PageForm(page, html)
        values = {name: each.value for name, each in shown.controls.items()}
        secret = {name for name, each in shown.controls.items() if each.type == "password"}
        for name in shown.fields:
            values[name] = _initial(shown.form, name)
            secret |= {name} if is_secret_input(shown.form, name) else set()
        for name, value in values.items():
            is_secret = name in secret or (model and is_secret_path(model, name))
            record[name] = _masked(value) if is_secret else plain(value)
    if not record:
        raise page.refusal("The admin did not show a form, so this needs a browser.")
    return record | {PAGE_URL: absolute(escape_uri_path(page.request.path))}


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


def record_on(page: Page) -> JSON:
    record = _fields(form_on(page)) | _rows(inlines_on(page))
    record.setdefault(PAGE_URL, absolute(escape_uri_path(page.request.path)))
    return record


def _rows(inlines: dict[str, Any]) -> JSON:
    return {
        name: [_fields(row) | _rows(nested_in(row)) for row in inline if row.original is not None]
        for name, inline in inlines.items()
        if not is_secret_model(inline.opts.model)
    }


def _fields(admin_form: Any, wanted: Container[str] | None = None) -> JSON:
    form, admin = admin_form.form, admin_form.model_admin
    row = form.instance
    record, labels = {"id": plain(row.pk)}, {}
    for position, name in enumerate(names_on(admin_form), 1):
        field = form.fields.get(name)
        key = key_for(name, position)
        if field is not None and field.widget.is_hidden:
            continue
        if wanted is not None and key not in wanted and f"{key}_label" not in wanted:
            continue
        if field is not None and name not in admin_form.readonly_fields:
            value = _initial(form, name)
        else:
            try:
                value = cell(name, row, admin)
            except (AttributeError, ValueError):  # The page shows these as empty too.
                value = None
        is_secret = is_secret_path(type(row), name) or is_secret_input(form, name)
        record.setdefault(key, _masked(value) if is_secret else value)
        if not is_secret and (label := _label(column_of(form, key), value)):
            labels[f"{key}_label"] = label
    return record | {key: label for key, label in labels.items() if key not in record}


def _label(column: Any, value: Any) -> str:
    """For a code that has too many fellows for the tool's description to explain."""
    if column is None or not column.choices or has_legend(column):
        return ""
    names, codes = choices_in(column), value if isinstance(value, list) else [value]
    found = {str(code): name for code, name in names.items()}
    label = ", ".join(found.get(str(code), str(code)) for code in codes if code is not None)
    return "" if label == str(value) else label


def sent_back(admin_form: Any, arguments: JSON) -> set[str]:
    """The names of the arguments that only repeat what a result shows of this stored row."""
    form = admin_form.form
    # Masked, or a read-only field would confirm a guess at a secret in it.
    shown = masked(data_result(_fields(admin_form, arguments)))["structuredContent"]
    return {
        name
        for name, value in arguments.items()
        if name in shown and _repeats(form, name, value, shown[name])
    }


def _repeats(form: Any, name: str, sent: Any, shown: Any) -> bool:
    column = column_of(form, name)
    if isinstance(sent, str) and isinstance(shown, dict | list):
        with suppress(ValueError):  # Some clients send every object as JSON text.
            sent = decode(sent.encode())
    if isinstance(shown, dict) and isinstance(column, FileField):  # A signed URL keeps changing.
        is_shown_form = isinstance(sent, dict) and sent.keys() <= shown.keys()
        return is_shown_form and sent.get("name") == shown["name"]
    if not is_same_json(sent, shown):
        return False
    if name in form.fields and column and not column.many_to_many:
        # A form may propose another value than the stored one, and to send that is to accept it.
        return bool(form.initial.get(name) == column.value_from_object(form.instance))
    return True


def _masked(value: Any) -> Any:
    return value if value is None or value == "" else MASK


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
    found = [related(field.prepare_value(row), label_of(field, row)) for row in rows]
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
    if isinstance(field, forms.MultipleChoiceField) and not isinstance(value, str | Manager):
        return [plain(each) for each in value] if isinstance(value, Iterable) else shown
    if isinstance(shown, list | dict) and _takes_text(field):  # Such as a list of tags.
        return plain(widget.format_value(field.prepare_value(value)) or "")
    return shown


def _takes_text(field: Any) -> bool:
    if not isinstance(field, forms.CharField):
        return False
    return field_schema("", field)["type"] in ("string", ["string", "null"])


def cell(name: Any, row: Model, admin: Any) -> Any:
    """A list's column, or a read-only field."""
    try:
        field, _, value = lookup_field(name, row, admin)
    except ObjectDoesNotExist:
        return None
    if is_secret_path(type(row), name):
        return _masked(value)
    if field is not None and field.concrete and isinstance(value, Model):
        return related(field.value_from_object(row), value)  # Its key may be a to_field.
    return plain(value)


def key_for(name: Any, position: int) -> str:
    """A column's key in a result. A column may be a function, and even a lambda."""
    name = name if isinstance(name, str) else getattr(name, "__name__", "<lambda>")
    return f"column_{position}" if name == "<lambda>" else name


def related(key: Any, name: Any) -> JSON:
    return {"id": plain(key), "name": text_of(name)}


def plain(value: Any) -> Any:
    match value:
        case None | bool() | int():
            return value
        case float():
            return value if math.isfinite(value) else str(value)
        case Decimal():
            return f"{value:f}"
        case datetime.datetime() if timezone.is_aware(value):
            return timezone.localtime(value).isoformat()
        case datetime.date() | datetime.time():
            return value.isoformat()
        case datetime.timedelta():
            return duration_iso_string(value)
        case Model():
            return MASK if is_secret_model(type(value)) else related(value.pk, value)
        case FieldFile():
            return {"name": value.name, "url": _url(value)} if value else None
        case Manager() | QuerySet():
            return [plain(each) for each in rows_of(value.all())]
        case dict():
            return {str(key): plain(each) for key, each in value.items()}
        case list() | tuple():
            return [plain(each) for each in value]
        case bytes() | memoryview():
            return f"{len(value):,} bytes"
    text = text_of(value)
    return MASK if is_hash(text) else text


def _url(file: FieldFile) -> str | None:
    try:
        return absolute(file.url)
    except (NotImplementedError, ValueError):  # Its storage serves no files.
        return None
