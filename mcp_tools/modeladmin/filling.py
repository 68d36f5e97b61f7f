"""An add or change page, filled in from a tool's arguments."""

import re
from functools import cache, partial
from importlib.resources import files
from itertools import chain
from typing import Any

from django.contrib.admin.helpers import InlineAdminForm
from django.contrib.admin.widgets import AutocompleteMixin, ForeignKeyRawIdWidget
from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.forms import formsets

from mcp_tools.declarations.handlers import Target
from mcp_tools.modeladmin.describing import editable
from mcp_tools.modeladmin.pages import Page
from mcp_tools.modeladmin.records import (
    PAGE_URL,
    form_on,
    inlines_on,
    names_on,
    nested_in,
    sent_back,
)
from mcp_tools.modeladmin.saving import Edit, split_members
from mcp_tools.modeladmin.secrets import without_masks
from mcp_tools.protocol import JSON
from mcp_tools.schemas.forms import is_masked, key_schema, widget_of
from mcp_tools.schemas.submissions import Submission, is_stored, tags_in
from mcp_tools.secrets.masking import is_hash
from mcp_tools.secrets.policy import is_secret_model

_ROWS: JSON = {"type": "array", "items": {"type": "object"}}


class FilledPage:
    """Raises InvalidArguments for what this user's page has no place for."""

    def __init__(self, page: Page, arguments: JSON) -> None:
        admin_form = form_on(page)
        self.admin = admin_form.model_admin  # django-polymorphic hands a row to its own type's.
        self.submission = Submission(partial(findable, self.admin.admin_site, page.request))
        self.edits: dict[str | None, Edit] = {}  # By the prefix of each existing row's form.
        self.notes: list[str] = []
        self.changed_inlines: set[str] = set()  # Their prefixes.
        # For each form's prefix: the path of its arguments, and those that were sent.
        self.sent: dict[str | None, tuple[str, JSON]] = {}
        if PAGE_URL in arguments and PAGE_URL not in admin_form.form.fields:  # It is a result.
            extras = {PAGE_URL, "notice"} - {*names_on(admin_form)}
            arguments = {name: each for name, each in arguments.items() if name not in extras}
        self._fill(admin_form, arguments, "", {}, inlines_on(page))
        self.submission.check()
        self.submission.data["_save"] = "Save"

    def targets(self) -> list[Target]:
        edits = self.edits.items()
        return [edit.target for prefix, edit in edits if edit.named or edit.deletes or not prefix]

    def _fill(
        self, admin_form: Any, arguments: JSON, path: str, others: JSON, inlines: dict[str, Any]
    ) -> JSON:
        """`others` has the schemas of the arguments that are neither fields nor inlines."""
        lists = [name for name, each in inlines.items() if not is_secret_model(each.opts.model)]
        arguments = self._fill_form(
            admin_form, arguments, path, others | dict.fromkeys(lists, _ROWS)
        )
        for name, inline in inlines.items():
            prefix = admin_form.form.add_prefix(name)
            if name in lists:
                self._fill_inline(inline, prefix, arguments.get(name, []), f"{path}{name}")
            else:
                self._count_forms(prefix, 0, 0)
        return arguments

    def _fill_form(self, admin_form: Any, arguments: JSON, path: str, others: JSON) -> JSON:
        form, submission = admin_form.form, self.submission
        shown = names_on(admin_form)
        names = [name for name in shown if name not in admin_form.readonly_fields]
        fields = editable({name: form.fields[name] for name in names if name in form.fields})
        repeated, carried = set(), {}
        if arguments and is_stored(form):
            repeated = sent_back(admin_form, arguments) - others.keys()
            arguments = {name: value for name, value in arguments.items() if name not in repeated}
            for name in arguments.keys() & fields.keys():
                if (tags := tags_in(form[name], arguments[name])) is None:
                    continue
                own = {str(tag): tag for tag in form[name].initial or ()}
                if {*tags} == own.keys():
                    repeated.add(name)
                    del arguments[name]
                else:  # The form's text has no way to escape a quotation mark.
                    quoted = {tag for tag in tags if tag in own and '"' in tag}
                    carried[name] = [own[tag] for tag in quoted]
                    arguments[name] = [tag for tag in tags if tag not in quoted]
        arguments = without_masks(arguments, form, shown, submission, path)
        locked = [name for name in arguments if name in shown and name not in {*fields, *others}]
        submission.problems += [
            f"{path}{name}: This field is read-only for you." for name in locked
        ]
        arguments = {name: value for name, value in arguments.items() if name not in locked}
        arguments = submission.tidy(arguments, fields, others, path, form)
        given = {name: value for name, value in arguments.items() if name in fields}
        submission.fill(form, given, path)
        self.sent[form.prefix] = (path, given)
        if form.instance._state.adding:
            for bound in form:
                if bound.name not in given:
                    self._prepopulate(admin_form, bound)
            return arguments
        is_saved = bool(given) or not path  # An inline's row is saved only if it changes.
        for bound in form:
            offered, unoffered = split_members(bound)
            if bound.name not in given:
                self._keep(bound, is_saved)
                if unoffered:
                    submission.show(bound, offered)
            elif unoffered:
                note = f"It also keeps {len(unoffered)} that your form does not offer."
                self.notes.append(f"{path}{bound.name}: {note}")
        self.edits[form.prefix] = Edit(form, set(given), submission, repeated)
        self.edits[form.prefix].carried = carried
        return arguments

    def _keep(self, bound: Any, is_saved: bool) -> None:
        field = bound.field
        # The site's code expects the empty box that a browser shows. Given the stored secret, it
        # would hash or encrypt that again.
        shows_value = field.required or getattr(widget_of(field), "render_value", True)
        if is_masked(field) and (is_hash(bound.initial) or (is_saved and not shows_value)):
            self.submission.data[bound.html_name] = ""

    def _prepopulate(self, admin_form: Any, bound: Any) -> None:
        data = self.submission.data
        for entry in admin_form.prepopulated_fields:  # In a browser, a script does this.
            if entry["field"].name == bound.name and not data.get(bound.html_name):
                text = " ".join(data.get(each.html_name, "") for each in entry["dependencies"])
                data[bound.html_name] = _urlify(text, bound.field)

    def _fill_inline(self, inline: Any, prefix: str, rows: Any, where: str) -> None:
        formset, problems = inline.formset, self.submission.problems
        if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
            problems.append(f"{where}: Input should be an array of objects.")
            return
        if rows:
            self.changed_inlines.add(prefix)
        shown = list(inline)  # If rows may be added, the last is the template for them.
        existing = {form.original.pk: form for form in shown if form.original is not None}
        count, changed, deleted = len(existing), set(), 0
        for number, row in enumerate(rows):
            path = f"{where}.{number}."
            key = _key_in(row, formset.model)
            if key in changed:
                problems.append(f"{path}id: An earlier row has this id.")
            elif key in existing:
                changed.add(key)
                if self._change_row(inline, existing[key], row, path):
                    deleted += 1
            elif key is not None and "id" not in formset.form.base_fields:
                problems.append(f"{path}id: There is no such row here. Leave it out to add one.")
            elif not inline.has_add_permission:
                problems.append(f"{path[:-1]}: You may not add rows here.")
            elif hasattr(type(formset), "empty_forms"):  # As django-polymorphic's has.
                problems.append(f"{path[:-1]}: Choosing a new row's type needs a browser.")
            else:
                self._add_row(_blank_row(inline, shown[-1], f"{prefix}-{count}"), row, path)
                count += 1
        for key in existing.keys() - changed:
            self._fill_row(existing[key], {}, f"{where}(id {key}).")
        # The formset does not check its maximum. In a browser, a script does.
        has_maximum = inline.opts.max_num is not None or formset.max_num != formsets.DEFAULT_MAX_NUM
        if has_maximum and count > len(existing) and count - deleted > formset.max_num:
            problems.append(f"{where}: At most {formset.max_num} rows are allowed.")
        # The page opens with its minimum of rows, which cannot be left blank.
        least = formset.min_num if inline.has_add_permission else 0
        for index in range(count, least):
            blank = _blank_row(inline, shown[-1], f"{prefix}-{index}")
            self._fill_row(blank, {}, f"{where}.{index}.")
        self._count_forms(prefix, max(count, least), len(existing))

    def _fill_row(self, admin_form: Any, row: JSON, path: str) -> JSON:
        others = row_schemas(admin_form.formset.model)
        return self._fill(admin_form, row, path, others, nested_in(admin_form))

    def _change_row(self, inline: Any, admin_form: Any, row: JSON, path: str) -> bool:
        """Whether the row is to be deleted."""
        values = {name: value for name, value in row.items() if name != "id"}
        if not (wish := self._fill_row(admin_form, values, path).get("delete")):
            return False
        if wish not in (True, False):
            self.submission.problems.append(f"{path}delete: Input should be true or false.")
        elif not (inline.formset.can_delete and inline.has_delete_permission):
            self.submission.problems.append(f"{path}delete: You may not delete rows here.")
        self._tick_delete(admin_form)
        self.edits[admin_form.form.prefix].deletes = True
        return True

    def _tick_delete(self, admin_form: Any) -> None:
        """For the rows nested in it too, as a script does. Otherwise they would be saved again."""
        self.submission.data[admin_form.form.add_prefix(formsets.DELETION_FIELD_NAME)] = "on"
        for row in chain.from_iterable(nested_in(admin_form).values()):
            if row.original is not None:
                self._tick_delete(row)

    def _add_row(self, admin_form: Any, row: JSON, path: str) -> None:
        problems = self.submission.problems
        earlier = len(problems)
        if self._fill_row(admin_form, row, path).get("delete"):
            problems.append(f"{path}delete: Send the id of the row to delete.")
        if len(problems) == earlier and not any(map(self._has_changed, admin_form.form)):
            problem = "The admin skips a new row that has only initial values. Change one of them."
            problems.append(f"{path[:-1]}: {problem}")

    def _has_changed(self, bound: Any) -> bool:
        return bool(bound.field.has_changed(bound.initial, self.submission.value_for(bound)))

    def _count_forms(self, prefix: str, total: int, initial: int) -> None:
        data = self.submission.data
        data[f"{prefix}-{formsets.TOTAL_FORM_COUNT}"] = str(total)
        data[f"{prefix}-{formsets.INITIAL_FORM_COUNT}"] = str(initial)


def row_schemas(model: Any) -> JSON:
    """What a row of an inline takes besides its fields."""
    return {
        "id": key_schema(model._meta.pk)
        | {"description": "Of the row to change. Omit it to add one."},
        "delete": {"type": "boolean"},
    }


def findable(site: Any, request: Any, field: Any) -> QuerySet[Any]:
    """The rows that this user could find by name in a relation's widget.

    A drop-down names all its choices, but a look-up only those that the other model's admin lists.
    """
    rows: QuerySet[Any] = field.queryset
    is_looked_up = isinstance(widget_of(field), AutocompleteMixin | ForeignKeyRawIdWidget)
    if is_looked_up and site.is_registered(rows.model):
        other = site.get_model_admin(rows.model)
        if not other.has_view_or_change_permission(request):
            return rows.none()
        return rows.filter(pk__in=other.get_queryset(request).order_by().values("pk"))
    return rows


def _urlify(text: str, field: Any) -> str:
    """As the admin's script does. Unlike slugify(), it spells out letters such as ß and ж."""
    text = re.sub(r"[\x1c-\x1f\x85]", "", text).replace("\ufeff", " ")  # As \s differs there.
    if getattr(field, "allow_unicode", False):
        text = re.sub(r"[^-\w\s]", "", text.lower())
    else:
        text = re.sub(r"[^-a-z0-9_\s]", "", text.translate(_spellings()).lower())
    slug = re.sub(r"[-\s]+", "-", text.strip())
    return slug[: getattr(field, "max_length", None) or 50].rstrip("-")


@cache
def _spellings() -> dict[int, str]:
    """Django has these tables only in its script. Their quotes differ from version to version."""
    script = files("django.contrib.admin").joinpath("static/admin/js/urlify.js").read_text("utf-8")
    pairs = re.findall(r"""([^\x00-\x7f])['"]?: ['"]([^'"]*)['"]""", script)
    return {ord(letter): spelling for letter, spelling in pairs}


def _key_in(row: JSON, model: Any) -> Any:
    if (value := row.get("id")) in (None, ""):
        return None
    try:
        return model._meta.pk.to_python(str(value))
    except ValidationError:
        return str(value)


def _blank_row(inline: Any, template: Any, prefix: str) -> Any:
    """As a script makes one, from the page's template for a new row."""
    form = inline.formset.empty_form
    form.prefix, form.inlines = prefix, getattr(template.form, "inlines", None)
    return InlineAdminForm(
        inline.formset,
        form,
        inline.fieldsets,
        inline.prepopulated_fields,
        None,
        inline.readonly_fields,
        model_admin=inline.opts,
    )
