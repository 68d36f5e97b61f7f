"""An add or change page, filled in from a tool's arguments."""

from functools import partial
from typing import Any

from django.contrib.admin.helpers import InlineAdminForm
from django.contrib.admin.widgets import AutocompleteMixin, ForeignKeyRawIdWidget
from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.forms import formsets
from django.utils.text import slugify

from mcp_tools.declarations.django_forms.schemas import is_masked, key_schema, widget_of
from mcp_tools.declarations.django_forms.submissions import Submission
from mcp_tools.modeladmin.describing import editable
from mcp_tools.modeladmin.pages import Page
from mcp_tools.modeladmin.records import form_on, inlines_on, names_on
from mcp_tools.modeladmin.saving import Kept
from mcp_tools.modeladmin.secrets import is_hash, is_secret_model
from mcp_tools.protocol import JSON

_ROWS: JSON = {"type": "array", "items": {"type": "object"}}


class FilledPage:
    """Raises InvalidArguments for what this user's page has no place for."""

    def __init__(self, page: Page, arguments: JSON) -> None:
        admin_form = form_on(page)
        self.submission = Submission(
            partial(findable, admin_form.model_admin.admin_site, page.request)
        )
        self.kept: list[Kept] = []
        # For each form's prefix: the path of its arguments, and those that were sent.
        self.sent: dict[str | None, tuple[str, JSON]] = {}
        inlines = {inline.formset.prefix: inline for inline in inlines_on(page)}
        lists = {
            name: _ROWS for name, each in inlines.items() if not is_secret_model(each.opts.model)
        }
        arguments = self._fill(admin_form, arguments, "", lists)
        for prefix, inline in inlines.items():
            if prefix in lists:
                self._fill_inline(inline, arguments.get(prefix, []))
            else:
                self._count_forms(inline.formset, 0, 0)
        self.submission.check()
        self.submission.data["_save"] = "Save"

    def _fill(self, admin_form: Any, arguments: JSON, path: str, others: JSON) -> JSON:
        form, submission = admin_form.form, self.submission
        shown = names_on(admin_form)
        names = [name for name in shown if name not in admin_form.readonly_fields]
        fields = editable({name: form.fields[name] for name in names if name in form.fields})
        locked = [name for name in arguments if name in shown and name not in {*fields, *others}]
        submission.problems += [
            f"{path}{name}: This field is read-only for you." for name in locked
        ]
        arguments = {name: value for name, value in arguments.items() if name not in locked}
        arguments = submission.tidy(arguments, fields, others, path)
        given = {name: value for name, value in arguments.items() if name in fields}
        submission.fill(form, given, path)
        self.sent[form.prefix] = (path, given)
        for bound in form:
            if bound.name not in given:
                self._keep(admin_form, bound)
        return arguments

    def _keep(self, admin_form: Any, bound: Any) -> None:
        """A field that was left out."""
        data, row = self.submission.data, bound.form.instance
        if is_masked(bound.field) and is_hash(bound.initial):
            data[bound.html_name] = ""  # Its form would hash the hash.
        if not row._state.adding:
            if kept := Kept.of(bound, self.submission.value_for(bound)):
                self.kept.append(kept)
            return
        for entry in admin_form.prepopulated_fields:  # In a browser, a script does this.
            if entry["field"].name == bound.name and not data.get(bound.html_name):
                text = " ".join(data.get(each.html_name, "") for each in entry["dependencies"])
                slug = slugify(text, getattr(bound.field, "allow_unicode", False))
                data[bound.html_name] = slug[: getattr(bound.field, "max_length", None)].strip("-")

    def _fill_inline(self, inline: Any, rows: Any) -> None:
        formset, problems = inline.formset, self.submission.problems
        if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
            problems.append(f"{formset.prefix}: Input should be an array of objects.")
            return
        existing = {form.original.pk: form for form in inline if form.original is not None}
        count, changed, deleted = len(existing), set(), 0
        for number, row in enumerate(rows):
            path = f"{formset.prefix}.{number}."
            key = _key_in(row, formset.model)
            if key in changed:
                problems.append(f"{path}id: An earlier row has this id.")
            elif key in existing:
                changed.add(key)
                deleted += self._change_row(inline, existing[key], row, path)
            elif key is not None and "id" not in formset.form.base_fields:
                problems.append(f"{path}id: There is no such row here. Leave it out to add one.")
            elif not inline.has_add_permission:
                problems.append(f"{path[:-1]}: You may not add rows here.")
            else:
                self._add_row(inline, count, row, path)
                count += 1
        for key in existing.keys() - changed:
            self._fill(existing[key], {}, f"{formset.prefix}(id {key}).", {})
        if count > len(existing) and count - deleted > formset.max_num:  # A script's job too.
            problems.append(f"{formset.prefix}: At most {formset.max_num} rows are allowed.")
        # The page opens with its minimum of rows, which cannot be left blank.
        least = formset.min_num if inline.has_add_permission else 0
        for index in range(count, least):
            self._fill(_blank_row(inline, index), {}, f"{formset.prefix}.{index}.", {})
        self._count_forms(formset, max(count, least), len(existing))

    def _change_row(self, inline: Any, admin_form: Any, row: JSON, path: str) -> bool:
        """Whether the row is to be deleted."""
        values = {name: value for name, value in row.items() if name != "id"}
        values = self._fill(admin_form, values, path, row_schemas(inline.formset.model))
        if not (wish := values.get("delete")):
            return False
        if wish not in (True, False):
            self.submission.problems.append(f"{path}delete: Input should be true or false.")
        elif not (inline.formset.can_delete and inline.has_delete_permission):
            self.submission.problems.append(f"{path}delete: You may not delete rows here.")
        self.submission.data[admin_form.form.add_prefix(formsets.DELETION_FIELD_NAME)] = "on"
        return True

    def _add_row(self, inline: Any, index: int, row: JSON, path: str) -> None:
        admin_form, submission = _blank_row(inline, index), self.submission
        earlier = len(submission.problems)
        if self._fill(admin_form, row, path, row_schemas(inline.formset.model)).get("delete"):
            submission.problems.append(f"{path}delete: Send the id of the row to delete.")
        is_sound = len(submission.problems) == earlier
        if is_sound and not any(map(self._has_changed, admin_form.form)):
            problem = "The admin skips a new row that has only initial values. Change one of them."
            submission.problems.append(f"{path[:-1]}: {problem}")

    def _has_changed(self, bound: Any) -> bool:
        return bool(bound.field.has_changed(bound.initial, self.submission.value_for(bound)))

    def _count_forms(self, formset: Any, total: int, initial: int) -> None:
        data = self.submission.data
        data[formset.add_prefix(formsets.TOTAL_FORM_COUNT)] = str(total)
        data[formset.add_prefix(formsets.INITIAL_FORM_COUNT)] = str(initial)


def row_schemas(model: Any) -> JSON:
    """What a row of an inline takes besides its fields."""
    return {
        "id": key_schema(model._meta.pk)
        | {"description": "Of the row to change. Omit it to add one."},
        "delete": {"type": "boolean"},
    }


def findable(site: Any, request: Any, field: Any) -> QuerySet[Any]:
    """A drop-down names all of its choices. These widgets name only what another admin lists."""
    rows: QuerySet[Any] = field.queryset
    is_looked_up = isinstance(widget_of(field), AutocompleteMixin | ForeignKeyRawIdWidget)
    if is_looked_up and site.is_registered(rows.model):
        other = site.get_model_admin(rows.model)
        if not other.has_view_or_change_permission(request):
            return rows.none()
        return rows.filter(pk__in=other.get_queryset(request).order_by().values("pk"))
    return rows


def _key_in(row: JSON, model: Any) -> Any:
    if (value := row.get("id")) in (None, ""):
        return None
    try:
        return model._meta.pk.to_python(str(value))
    except ValidationError:
        return str(value)


def _blank_row(inline: Any, index: int) -> Any:
    form = inline.formset.empty_form
    form.prefix = inline.formset.add_prefix(index)
    return InlineAdminForm(
        inline.formset,
        form,
        inline.fieldsets,
        inline.prepopulated_fields,
        None,
        inline.readonly_fields,
        model_admin=inline.opts,
    )
