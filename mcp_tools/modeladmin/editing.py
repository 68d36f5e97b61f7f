"""add_<model> and change_<model>: open the page, fill it in, and save it."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from django.contrib import messages
from django.contrib.admin import ModelAdmin
from django.core.exceptions import NON_FIELD_ERRORS, PermissionDenied
from django.db import connections, router
from django.db.models import QuerySet
from django.http import Http404

from mcp_tools.declarations.context import Context
from mcp_tools.declarations.django_forms.markup import text_of
from mcp_tools.declarations.django_forms.schemas import form_schema
from mcp_tools.declarations.django_forms.submissions import errors_of
from mcp_tools.declarations.hints import Hint
from mcp_tools.declarations.problems import refuse
from mcp_tools.exceptions import ToolError
from mcp_tools.modeladmin.base import AdminTool, result_of
from mcp_tools.modeladmin.cells import plain
from mcp_tools.modeladmin.filling import FilledPage, row_schemas
from mcp_tools.modeladmin.pages import Page, get, open_page, post
from mcp_tools.modeladmin.records import ViewTool, form_on, inlines_on, names_on
from mcp_tools.modeladmin.saving import Saves
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import described

if TYPE_CHECKING:
    from mcp_tools.modeladmin.access import Rights

# With any of these, a field that one user must fill in may be closed or filled in for another.
_PER_USER = (
    *("get_changeform_initial_data", "get_exclude", "get_fields", "get_fieldsets"),
    *("get_form", "get_readonly_fields"),
)


class _FormTool(AdminTool):
    def _inline_schemas(self, *, is_new: bool) -> JSON:
        schemas = {}
        for prefix, (inline, fields) in self.outline.inlines(is_new=is_new).items():
            row = form_schema(fields, is_new=is_new)
            note = f"Its {text_of(inline.verbose_name_plural)}."
            if not is_new:
                row["properties"] |= row_schemas(inline.model)
                note += " Rows that are not listed stay as they are."
            schemas[prefix] = {"type": "array", "items": row, "description": note}
        return schemas

    def _prepare(self, url: str, arguments: JSON, context: Context) -> Callable[[], JSON]:
        filled = open_page(context, get(url), partial(self._fill, arguments))
        return partial(self._save, url, filled, context)

    def _fill(self, arguments: JSON, page: Page) -> FilledPage:
        admin_form = form_on(page)
        if self.page == "change" and not page.context.get("has_change_permission", True):
            raise PermissionDenied(f"You may not change this {self.options.verbose_name}.")
        filled = FilledPage(page, arguments)
        _try_form(admin_form, filled)
        return filled

    def _save(self, url: str, filled: FilledPage, context: Context) -> JSON:
        saves = Saves(self.admin.model, filled.kept)

        def read(page: Page) -> list[str]:
            if problems := _errors_on(page, filled):
                raise refuse(problems + page.said(messages.ERROR))
            page.check()
            if saves.key is None:
                raise page.refusal("The admin saved nothing, so this needs a browser.")
            return page.said(messages.WARNING)

        target = post(url, filled.submission.data, filled.submission.files)
        warnings = open_page(context, target, read, saves.watching)
        try:
            record = ViewTool(self.outline).read(saves.key, context)
        except (PermissionDenied, Http404, ToolError):  # The user may not view what they saved.
            record = {"id": plain(saves.key)}
        return result_of(record, warnings)


class AddTool(_FormTool):
    verb = page = "add"
    hints = ~Hint.DESTRUCTIVE

    @property
    def summary(self) -> str:
        return f"Add one {self.options.verbose_name}, through the admin's form."

    def describe_arguments(self) -> JSON:
        schema = form_schema(self.outline.add_fields, is_new=True)
        properties, kind = schema["properties"], type(self.admin)
        is_fixed = all(getattr(kind, name) is getattr(ModelAdmin, name) for name in _PER_USER)
        required = [
            n for n in schema.pop("required", ()) if n not in self.admin.prepopulated_fields
        ]
        if not is_fixed:
            properties |= {
                name: described(properties[name], "Usually required.") for name in required
            }
        elif required:
            schema["required"] = required
        properties |= self._inline_schemas(is_new=True)
        return schema

    def is_allowed(self, rights: "Rights") -> bool:
        return bool(self.admin.has_add_permission(rights.request))

    def prepare(self, arguments: JSON, context: Context) -> Callable[[], JSON]:
        return self._prepare(self.url(), arguments, context)


class ChangeTool(_FormTool):
    verb = page = "change"

    @property
    def summary(self) -> str:
        return f"Change one {self.options.verbose_name}, through the admin's form."

    @property
    def description(self) -> str:
        return f"{self.summary} A field that is left out keeps its value, and null empties one."

    def describe_arguments(self) -> JSON:
        fields = {name: each for name, each in self.outline.change_fields.items() if name != "id"}
        schema = self.id_schema
        schema["properties"] |= form_schema(fields, is_new=False)["properties"]
        schema["properties"] |= self._inline_schemas(is_new=False)
        return schema

    def is_allowed(self, rights: "Rights") -> bool:
        return rights.for_some_row(self.admin, "change")

    def prepare(self, arguments: JSON, context: Context) -> Callable[[], JSON]:
        key = self.id_in({"id": arguments.get("id")})
        self._lock(key)
        values = {name: value for name, value in arguments.items() if name != "id"}
        return self._prepare(self.url(key), values, context)

    def _lock(self, key: Any) -> None:
        """The form posts every field, and would undo a change made since it was read."""
        alias = router.db_for_write(self.admin.model)
        if connections[alias].in_atomic_block and connections[alias].features.has_select_for_update:
            rows: QuerySet[Any] = QuerySet(self.admin.model, using=alias).filter(pk=key).order_by()
            list(rows.select_for_update().values_list("pk"))


def _try_form(admin_form: Any, filled: FilledPage) -> None:
    """So that nobody is asked to confirm or approve what the form will refuse."""
    blank, submission = admin_form.form, filled.submission
    try:
        form = type(blank)(submission.data, submission.files, instance=blank.instance)
    except (KeyError, TypeError):  # The admin gives it more than that, so only saving can tell.
        return
    # A view may fill in, once posted, the fields that its page does not show.
    shown = [name for name in names_on(admin_form) if name in form.fields]
    shown = [name for name in shown if not form[name].is_hidden]
    if form.errors and form.errors.keys() <= {*shown, NON_FIELD_ERRORS}:
        raise refuse(list(errors_of(form, filled.sent[blank.prefix][1])))


def _errors_on(page: Page, filled: FilledPage) -> list[str]:
    if "adminform" not in page.context or page.redirect:
        return []
    forms, problems = [page.context["adminform"].form], []
    for inline in inlines_on(page):
        formset = inline.formset
        forms += formset.forms
        problems += [f"{formset.prefix}: {text_of(each)}" for each in formset.non_form_errors()]
    for form in forms:
        path, given = filled.sent.get(form.prefix, (f"{form.prefix}.", {}))
        problems += errors_of(form, given, path)
    return problems
