"""What an admin would show a superuser, for the schemas that every caller shares.

No stored user is involved, so an admin's methods may fail here. Each then has a plainer fallback.
"""

import copy
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, TypeVar

from django import forms
from django.contrib.admin.utils import NotRelationField, flatten_fieldsets, get_fields_from_path
from django.core.exceptions import FieldDoesNotExist
from django.db import DEFAULT_DB_ALIAS, router, transaction
from django.db.models import Model
from django.http import HttpRequest
from django.utils.functional import SimpleLazyObject

from mcp_tools.database.watcher import refusing_queries, without_queries
from mcp_tools.modeladmin.secrets import leads_to_secret
from mcp_tools.schemas.forms import is_editable, with_model_limits
from mcp_tools.secrets.policy import is_secret_model
from mcp_tools.site.requests import unsaved_user

T = TypeVar("T")
Fields = dict[str, forms.Field]

logger = logging.getLogger("mcp_tools")

_PROBED_BY_THE_ORM = ("resolve_expression", "as_sql", "filterable", "get_source_expressions")


class Outline:
    """One ModelAdmin's fields and inlines. Each is worked out on first use."""

    def __init__(self, admin: Any) -> None:
        self.admin = admin

    @cached_property
    def add_fields(self) -> Fields:
        return editable(self._fields(self.admin, [None]))

    @cached_property
    def change_fields(self) -> Fields:
        return editable(self._fields(self.admin, self._rows))

    @cached_property
    def page_fields(self) -> Fields:
        """Those of the form that an admin with no model shows in place of its list."""
        return editable(self._first([partial(_page_fields, self.admin)]) or {})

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

    @cached_property
    def shown_names(self) -> list[Any]:
        """Those of a change page, read-only or not. An inline's come after its prefix and a dot."""
        names = self._names(self.admin)
        for prefix, (inline, _) in self.inlines(is_new=False).items():
            names += [f"{prefix}.{name}" for name in self._names(inline)]
        return names

    def columns(self, names: Iterable[Any]) -> dict[str, Any]:
        """The models' own fields among these."""
        found = {}
        for name in filter(lambda name: isinstance(name, str), names):
            prefix, _, path = name.rpartition(".")
            model = self._inline_models[prefix] if prefix else self.admin.model
            with suppress(FieldDoesNotExist, NotRelationField):
                column = get_fields_from_path(model, path)[-1]
                if column.concrete:
                    found[name] = column
        return found

    @cached_property
    def _inline_models(self) -> dict[str, Any]:
        return {prefix: each.model for prefix, (each, _) in self.inlines(is_new=False).items()}

    def _names(self, admin: Any) -> list[str]:
        rows = self._rows
        attempts = [partial(admin.get_fieldsets, superuser_request(), row) for row in rows]
        names = flatten_fieldsets(self._first(attempts) or ()) or self._fields(admin, rows)
        return [name for name in names if isinstance(name, str)]

    def ask(self, method: str, fallback: T) -> T:
        """What one of the admin's get_...(request) methods gives."""
        return self._first([lambda: getattr(self.admin, method)(superuser_request())]) or fallback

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
        model = self.admin.model
        alias = router.db_for_write(model) if issubclass(model, Model) else DEFAULT_DB_ALIAS
        for attempt in attempts:
            try:
                with transaction.atomic(alias):
                    result = attempt()
                    transaction.set_rollback(True, alias)  # Describing must leave nothing behind.
                    return result
            except Exception:
                logger.debug("%s needs a real user to be described.", self.admin, exc_info=True)
        return None


def editable(fields: Fields) -> Fields:
    return {
        name: field
        for name, field in fields.items()
        if is_editable(field) and not leads_to_secret(field)
    }


def _formsets(admin: Any, row: Any) -> list[Any]:
    return list(admin.get_formsets_with_inlines(superuser_request(), row))


def _fixed_fields(admin: Any, row: Any) -> Fields:
    with refusing_queries():
        return _form_fields(admin, row)


def _live_fields(admin: Any, row: Any) -> Fields:
    declared = {column.name for column in admin.model._meta.fields if column.choices}
    return _without_choices(_form_fields(admin, row), declared)


def _page_fields(admin: Any) -> Fields:
    request = superuser_request()
    request.META["SCRIPT_NAME"] = ""
    context = admin.changelist_view(request).context_data
    (form,) = (each for each in context.values() if isinstance(each, forms.BaseForm))
    return _without_choices(form.fields, set())


def _without_choices(original: Fields, declared: set[str]) -> Fields:
    """Choices that came from the database would go stale, and may not be every caller's to see."""
    fields: dict[str, Any] = copy.deepcopy(original)
    for name in fields.keys() - declared:
        if isinstance(fields[name], forms.ChoiceField) and not hasattr(fields[name], "queryset"):
            fields[name].choices = []
    return fields


def _form_fields(admin: Any, row: Any) -> Fields:
    request = superuser_request()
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


def superuser_request() -> Any:
    """A superuser's request. Whatever middleware would have put on it, or on the user, is None."""
    request = _Request()
    request.method = "GET"
    request.user = _User(_superuser)  # type: ignore[assignment]
    return request


class _Request(HttpRequest):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return {} if name == "session" else None


class _User(SimpleLazyObject):  # type: ignore[type-arg]
    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name in _PROBED_BY_THE_ORM:
                raise
            return None


def _superuser() -> Any:
    user = unsaved_user()
    vars(user).update(is_active=True, is_staff=True, is_superuser=True)
    user.has_perm = user.has_perms = user.has_module_perms = lambda *args, **kwargs: True
    return user
