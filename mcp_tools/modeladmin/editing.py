"""add_<model> and change_<model>: open the page, fill it in, and save it."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from django.contrib import messages
from django.contrib.admin import ModelAdmin
from django.core.exceptions import NON_FIELD_ERRORS, ObjectDoesNotExist, PermissionDenied
from django.http import Http404

from mcp_tools.calls import batches, effects
from mcp_tools.calls.secrets import note_input
from mcp_tools.conf import get_settings
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.handlers import Bound, Contract, Target
from mcp_tools.declarations.tools import Hint
from mcp_tools.exceptions import ToolError
from mcp_tools.modeladmin.base import AdminTool, result_of
from mcp_tools.modeladmin.describing import Fields
from mcp_tools.modeladmin.filling import FilledPage, row_schemas
from mcp_tools.modeladmin.pages import Page, get, open_page, post
from mcp_tools.modeladmin.permissions import Permissions
from mcp_tools.modeladmin.records import (
    PAGE_URL,
    ViewTool,
    form_on,
    inlines_on,
    is_replaced,
    names_on,
    nested_in,
    plain,
    values_on,
)
from mcp_tools.modeladmin.saving import Saving
from mcp_tools.modeladmin.steps import Steps
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import described
from mcp_tools.schemas.errors import refuse
from mcp_tools.schemas.forms import form_schema, is_masked, text_of
from mcp_tools.schemas.results import data_result
from mcp_tools.schemas.submissions import errors_of
from mcp_tools.secrets.masking import MASK
from mcp_tools.secrets.policy import is_secret_path
from mcp_tools.secrets.results import masked
from mcp_tools.sources.expect import expecting
from mcp_tools.sources.selection import selectable

# Where an admin overrides any of these, the fields that are required may differ by user.
_PER_USER = (
    "get_changeform_initial_data",
    "get_exclude",
    "get_fields",
    "get_fieldsets",
    "get_form",
    "get_readonly_fields",
)
_SAVED_OTHERS = "Warning: The admin saved other rows, and not this one."


class _FormTool(AdminTool):
    def _inline_schemas(self, *, is_new: bool, parent: Any = None) -> JSON:
        schemas = {}
        for prefix, (inline, fields) in self.outline.inlines(is_new=is_new, parent=parent).items():
            row = _schema_of(fields, inline.model, is_new=is_new)
            if getattr(inline, "inlines", None):
                row["properties"] |= self._inline_schemas(is_new=is_new, parent=inline)
            note = f"Its {text_of(inline.verbose_name_plural)}."
            if not is_new:
                row["properties"] |= row_schemas(inline.model)
                note += " Rows that are not listed stay as they are."
            schemas[prefix] = {"type": "array", "items": row, "description": note}
        return schemas

    def _prepare(self, arguments: JSON, context: Context, key: Any = None) -> Bound:
        values = {name: value for name, value in arguments.items() if key is None or name != "id"}

        def read(page: Page) -> Bound:
            if is_replaced(page):
                rows = [] if key is None else [Target(self.model, [key])]
                bound = bind_form(self, values, context, page)
                return bound._replace(arguments=arguments, targets=lambda: rows)
            filled = self._fill(values, page)
            return Bound(partial(self._save, filled, context, key), arguments, filled.targets)

        return open_page(context, get(self._url(key)), read)

    def _url(self, key: Any) -> str:
        return self.url() if key is None else self.url(key)

    def _fill(self, arguments: JSON, page: Page) -> FilledPage:
        fields = form_on(page).form.fields  # If there is none, it raises in the admin's words.
        if self.page == "change" and not page.context.get("has_change_permission", True):
            raise PermissionDenied(f"You may not change this {self.opts.verbose_name}.")
        filled = FilledPage(page, arguments)
        for name in arguments.keys() - self.input_schema["properties"].keys():  # This user's own.
            is_password = name in fields and is_masked(fields[name])
            note_input(name, arguments[name], is_password=is_password)
        if not batches.runs_at_once() and (problems := _foreseen_errors(page, filled)):
            raise refuse(problems)
        return filled

    def _save(self, filled: FilledPage, context: Context, key: Any) -> JSON:
        saving, name = Saving(self.model, filled.admin, filled.edits), self.opts.pk.name
        _path, given = filled.sent[None]
        # Given another primary key, Django saves a second row and leaves the first as it was.
        may_copy = key is not None and name in given and str(given[name]) != str(key)
        if may_copy:
            effects.hold()

        def read(page: Page) -> list[str]:
            if problems := errors_on(page, filled):
                raise refuse(problems + page.said(messages.ERROR))
            warnings = page.warnings(has_saved=page.has_saved)
            if saving.key is None:
                if not page.has_saved:
                    raise page.refusal("The admin saved nothing, so this needs a browser.")
                return [_SAVED_OTHERS, *(warnings or page.said())]
            if may_copy and saving.key != key and self.stored_rows.filter(pk=key).exists():
                problem = "The admin would save a copy under this key, and leave the row as it is."
                raise refuse([f"{name}: {problem} Add a new one instead."])
            return warnings

        target = post(self._url(key), filled.submission.data, filled.submission.files)
        notes = open_page(context, target, read, saving.watching) + filled.notes
        saved = key if saving.key is None else saving.key
        if saved is not None and batches.is_result_used():
            # The user may not view what they saved, or it may be too long for a result.
            with suppress(PermissionDenied, Http404, ToolError):
                return result_of(ViewTool(self.outline).read(saved, context), notes)
        return result_of({"id": plain(saved)}, notes)


class AddTool(_FormTool):
    verb = page = "add"
    hints = ~Hint.DESTRUCTIVE

    @property
    def summary(self) -> str:
        return f"Add one {self.opts.verbose_name}, through the admin's form."

    def describe_arguments(self) -> JSON:
        schema = _schema_of(self.outline.add_fields, self.model, is_new=True)
        properties, kind = schema["properties"], type(self.admin)
        prepopulated = self.admin.prepopulated_fields
        required = [name for name in schema.pop("required", ()) if name not in prepopulated]
        if any(getattr(kind, name) is not getattr(ModelAdmin, name) for name in _PER_USER):
            for name in required:
                properties[name] = described(properties[name], "Usually required.")
        elif required:
            schema["required"] = required
        properties |= self._inline_schemas(is_new=True)
        return schema

    def is_allowed(self, permissions: Permissions) -> bool:
        return bool(self.admin.has_add_permission(permissions.request))

    def prepare(self, arguments: JSON, context: Context) -> Bound:
        return self._prepare(arguments, context)


class ChangeTool(_FormTool):
    verb = page = "change"

    @cached_property
    def contract(self) -> Contract:
        return selectable(expecting(self), is_write=True)

    @property
    def summary(self) -> str:
        return f"Change one {self.opts.verbose_name}, through the admin's form."

    @property
    def description(self) -> str:
        return f"{self.summary} A field that is left out keeps its value, and null empties one."

    def describe_arguments(self) -> JSON:
        fields = {name: each for name, each in self.outline.change_fields.items() if name != "id"}
        schema = self.id_schema
        schema["properties"] |= _schema_of(fields, self.model, is_new=False)["properties"]
        schema["properties"] |= self._inline_schemas(is_new=False)
        return schema

    def is_allowed(self, permissions: Permissions) -> bool:
        return permissions.for_some_row(self.admin, "change")

    def prepare(self, arguments: JSON, context: Context) -> Bound:
        key = self.id_in({"id": arguments.get("id")})
        shown = partial(ViewTool(self.outline).read, key, context)
        return self._prepare(arguments, context, key)._replace(shown=shown)


def bind_form(tool: AdminTool, arguments: JSON, context: Context, page: Page) -> Bound:
    """For a page that the site has replaced with a form of its own."""
    shown = masked(data_result(values_on(page, tool.model)))["structuredContent"]
    ignored = {PAGE_URL, "notice", *get_settings().IGNORED_ARGUMENTS} - (shown.keys() - {PAGE_URL})
    values = {
        name: value
        for name, value in arguments.items()
        if name not in ignored and not (MASK in str(value) and value == shown.get(name))
    }
    steps = Steps(tool, context, values)
    target = steps.start_at(page)

    def run() -> JSON:
        effects.hold()  # A further page may need a browser.
        return steps.take(target).result()

    return Bound(run, arguments)


def _schema_of(fields: Fields, model: Any, *, is_new: bool) -> JSON:
    """The format is what keeps an argument out of the log."""
    schema = form_schema(fields, is_new=is_new)
    for name, node in schema["properties"].items():
        if is_secret_path(model, name):
            node["format"] = "password"
            node.pop("default", None)
    return schema


def _foreseen_errors(page: Page, filled: FilledPage) -> list[str]:
    """So that nobody is asked to confirm or approve what the forms will refuse."""
    admin_form, submission = form_on(page), filled.submission
    blank, saving = admin_form.form, Saving(filled.admin.model, filled.admin, filled.edits)
    try:
        form = saving.form_class(type(blank))(
            submission.data, submission.files, instance=blank.instance
        )
    except (KeyError, TypeError):  # The admin gives it more than that, so only saving can tell.
        return []
    if not _is_conclusive(form, admin_form):
        return []
    problems = _form_errors(form, filled)
    for inline in inlines_on(page).values():
        # The site's code may count on what the view does to the row first, such as in save_form().
        with suppress(AttributeError, KeyError, ObjectDoesNotExist, TypeError, ValueError):
            problems += _foreseen_in(inline, form.instance, page, filled, saving)
    return problems


def errors_on(page: Page, filled: FilledPage) -> list[str]:
    """Those of the page that came back from saving."""
    if "adminform" not in page.context or page.redirect:
        return []
    problems = _form_errors(page.context["adminform"].form, filled)
    for formset in _formsets_in(inlines_on(page)):
        problems += _formset_errors(formset, formset.forms, filled)
    # The admin lists them all, also for forms that are nowhere else in the context.
    return problems or [text_of(each) for each in page.context.get("errors", ())]


def _foreseen_in(
    inline: Any, parent: Any, page: Page, filled: FilledPage, saving: Saving
) -> list[str]:
    prefix, submission = inline.formset.prefix, filled.submission
    if prefix not in filled.changed_inlines:
        return []
    keywords = inline.model_admin.get_formset_kwargs(page.request, parent, inline.opts, prefix)
    keywords |= {"data": submission.data, "files": submission.files}
    formset = saving.form_class(type(inline.formset))(**keywords)
    formset.full_clean()
    # The admin does not check the rows that the user may only view.
    forms = formset.forms if inline.has_change_permission else formset.extra_forms
    forms = [form for form in forms if not formset.data.get(form.add_prefix("DELETE"))]
    if not all(_is_conclusive(form, inline) for form in forms):
        return []
    return _formset_errors(formset, forms, filled)


def _is_conclusive(form: Any, layout: Any) -> bool:
    """A view may fill in, once posted, the fields that its page does not show."""
    shown = [name for name in names_on(layout) if name in form.fields and not form[name].is_hidden]
    return bool(form.errors.keys() <= {*shown, NON_FIELD_ERRORS})


def _formsets_in(inlines: dict[str, Any]) -> Iterator[Any]:
    for inline in inlines.values():
        yield inline.formset
        for row in inline:
            yield from _formsets_in(nested_in(row))


def _formset_errors(formset: Any, forms: list[Any], filled: FilledPage) -> list[str]:
    problems = [f"{formset.prefix}: {text_of(each)}" for each in formset.non_form_errors()]
    return problems + [problem for form in forms for problem in _form_errors(form, filled)]


def _form_errors(form: Any, filled: FilledPage) -> list[str]:
    path, given = filled.sent.get(form.prefix, (f"{form.prefix}.", {}))
    return list(errors_of(form, given, path))
