"""What an admin would show a superuser, for the schemas that every caller shares.

No stored user is involved, so an admin's methods may fail here. Each then has a plainer fallback.
"""

import copy
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any, TypeVar

from django import forms
from django.contrib.admin.utils import flatten_fieldsets
from django.db import router, transaction

from mcp_tools.declarations.django_forms.schemas import is_editable, with_model_limits
from mcp_tools.modeladmin.secrets import (
    fields_along,
    is_secret_field,
    is_secret_model,
    is_secret_path,
    leads_to_secret,
)
from mcp_tools.modeladmin.stand_ins import refusing_queries, stand_in_request, without_queries

T = TypeVar("T")
Fields = dict[str, forms.Field]

logger = logging.getLogger("mcp_tools")


class Outline:
    """One ModelAdmin's fields, inlines and secret columns. Each is worked out on first use."""

    def __init__(self, admin: Any) -> None:
        self.admin = admin
        self._inline_secrets: dict[Any, set[str]] = {}

    @cached_property
    def add_fields(self) -> Fields:
        return editable(self._fields(self.admin, [None]))

    @cached_property
    def change_fields(self) -> Fields:
        return editable(self._change_form)

    @cached_property
    def secret_names(self) -> set[str]:
        """They stay secret in lists too, and for a user whose page has them as plain text."""
        return _secret_names(self.admin, self._change_form, self._fields(self.admin, [None]))

    def secret_names_of(self, inline: Any) -> set[str]:
        key = (type(inline), inline.model)  # The admin makes an inline anew for each request.
        if key not in self._inline_secrets:
            self._inline_secrets[key] = _secret_names(inline, self._fields(inline, self._rows))
        return self._inline_secrets[key]

    def is_secret(self, name: Any) -> bool:
        """Whether a column is secret, here or in the admin of the model that it leads to."""
        if name in self.secret_names or is_secret_path(self.admin.model, name):
            return True
        path, site = fields_along(self.admin.model, name), self.admin.admin_site
        if len(path) < 2 or not site.is_registered(path[-1].model):
            return False
        other = _related_outline(site.get_model_admin(path[-1].model))
        return path[-1].name in other.secret_names

    def inlines(self, *, is_new: bool, parent: Any = None) -> dict[str, tuple[Any, Fields]]:
        """Each inline and its fields, by its formset's prefix. `parent` has nested inlines."""
        admin, found, counts = parent or self.admin, {}, Counter[str]()
        rows = [None] if is_new or parent else self._rows
        attempts = [partial(_formsets, admin, row) for row in rows]
        for formset, inline in self._first(attempts) or ():
            prefix = formset.get_default_prefix()
            counts[prefix] += 1
            if counts[prefix] != 1 or not prefix:
                prefix = f"{prefix}-{counts[prefix]}"
            if not is_secret_model(inline.model):
                fields = editable(self._fields(inline, rows))
                if link_to_parent := getattr(formset, "fk", None):
                    fields.pop(link_to_parent.name, None)
                found[prefix] = (inline, fields)
        return found

    def ask(self, method: str, fallback: T) -> T:
        """What one of the admin's get_...(request) methods gives."""
        return self._first([lambda: getattr(self.admin, method)(stand_in_request())]) or fallback

    @cached_property
    def _change_form(self) -> Fields:
        return self._fields(self.admin, self._rows)

    @property
    def _rows(self) -> list[Any]:
        """What to try as the row of a change page: a blank one, and then none."""
        blank = self._first([self.admin.model])
        return [blank, None] if blank else [None]

    def _fields(self, admin: Any, rows: list[Any]) -> Fields:
        attempts = [
            partial(kind, admin, row) for row in rows for kind in (_fixed_fields, _live_fields)
        ]
        fields = self._first([*attempts, partial(_declared_fields, admin)])
        return with_model_limits(fields or {}, admin.model)

    def _first(self, attempts: Sequence[Callable[[], T]]) -> T | None:
        """The result of the first attempt that does not raise."""
        alias = router.db_for_write(self.admin.model)
        for attempt in attempts:
            try:
                with transaction.atomic(alias):
                    result = attempt()
                    transaction.set_rollback(True, alias)  # Describing must leave nothing behind.
                    return result
            except Exception:
                logger.debug("%s needs a real user to be described.", self.admin, exc_info=True)
        return None


_related_outline = cache(Outline)


def editable(fields: Fields) -> Fields:
    return {
        name: field
        for name, field in fields.items()
        if is_editable(field) and not leads_to_secret(field)
    }


def _secret_names(admin: Any, *field_sets: Fields) -> set[str]:
    # A field that is read-only is in none of the sets, but its form still declares it.
    widgets = getattr(getattr(admin.form, "_meta", None), "widgets", None) or {}
    names = {name for name in widgets if getattr(widgets[name], "input_type", "") == "password"}
    for fields in (*field_sets, admin.form.declared_fields):
        names |= {name for name, field in fields.items() if is_secret_field(field)}
    return names


def _formsets(admin: Any, row: Any) -> list[Any]:
    return list(admin.get_formsets_with_inlines(stand_in_request(), row))


def _fixed_fields(admin: Any, row: Any) -> Fields:
    with refusing_queries():
        return _form_fields(admin, row)


def _live_fields(admin: Any, row: Any) -> Fields:
    """Choices that came from the database would go stale, and may not be every caller's to see."""
    fields: dict[str, Any] = copy.deepcopy(_form_fields(admin, row))
    declared = {column.name for column in admin.model._meta.fields if column.choices}
    for name in fields.keys() - declared:
        if isinstance(fields[name], forms.ChoiceField) and not hasattr(fields[name], "queryset"):
            fields[name].choices = []
    return fields


def _form_fields(admin: Any, row: Any) -> Fields:
    request = stand_in_request()
    names = flatten_fieldsets(admin.get_fieldsets(request, row))
    if hasattr(admin, "get_formset"):
        form = admin.get_formset(request, row).form
    else:
        form = admin.get_form(request, row, change=row is not None, fields=names)
    read_only = admin.get_readonly_fields(request, row)
    fields = without_queries(lambda: form().fields) or form.base_fields
    return {name: fields[name] for name in names if name in fields and name not in read_only}


def _declared_fields(admin: Any) -> Fields:
    names = flatten_fieldsets(admin.fieldsets or [(None, {"fields": admin.fields or ()})])
    left_out = [*(admin.exclude or ()), *admin.readonly_fields]
    fields = forms.fields_for_model(admin.model) | admin.form.declared_fields
    offered = fields.keys() - left_out
    return {name: fields[name] for name in names or fields if name in offered}
