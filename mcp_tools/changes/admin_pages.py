"""Asking one ModelAdmin, or one inline, which recorded rows and fields it would show a person."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from django.apps import apps
from django.core.exceptions import PermissionDenied, ValidationError
from django.db import Error as DatabaseError
from django.db import connections, router
from django.db.models import CharField, Model, QuerySet, TextField
from django.http import Http404

from mcp_tools.database import watcher
from mcp_tools.database.search import search_form
from mcp_tools.secrets.policy import is_secret_field
from mcp_tools.stock import module_of

T = TypeVar("T")
BATCH_SIZE = 900  # Older SQLite takes 999 parameters.

_FORM_HOOKS = ("get_fieldsets", "get_fields", "get_form", "get_formset")
_FIELD_HOOKS = (*_FORM_HOOKS, "get_exclude", "get_readonly_fields")
_VIEW_HOOKS = ("has_view_or_change_permission", "has_view_permission", "has_change_permission")

logger = logging.getLogger("mcp_tools")


@dataclass(eq=False)
class Row:
    """A recorded row, and what has been found out about who sees it."""

    model: Any  # None if it has left the code.
    database: str
    pk: str
    recorded: list[Any] = field(default_factory=list)
    is_absent: bool = False  # Deleted, or only rehearsed. Another row may have its key by now.
    absent: dict[tuple[Any, str], "Row"] = field(default_factory=dict)  # Those of the same call.
    sights: list["Sight"] = field(default_factory=list)
    offered: Any = None  # What an API shows of it, with the `instance` and `fields` of a Sight.
    plain: list[Any] = field(default_factory=list)  # Its model's fields that are not secret.
    is_open: bool = False  # Whether they see it whole, with no admin's word.
    # For an entry of the admin's log: the instance, and the row that it is about.
    entry: Any = None
    subject: "Row | None" = None

    @property
    def is_visible(self) -> bool:
        return self.subject.is_visible if self.subject else self.is_open or bool(self._shown_as)

    def related(self, model: Any, key: Any) -> "Row":
        if gone := self.absent.get((root_of(model), str(key))):
            return Row(gone.model, gone.database, gone.pk, gone.recorded, True, self.absent)
        return Row(model, router.db_for_write(model), str(key), absent=self.absent)

    @cached_property
    def stand_in(self) -> Any:
        """An instance with just the values that were recorded."""
        sides = {each["name"]: each.get("new", each.get("old")) for each in self.recorded}
        sides[self.model._meta.pk.name], values = self.pk, {}
        for each in self.model._meta.concrete_fields:
            with suppress(KeyError, ValidationError, ValueError, TypeError):
                values[each.attname] = each.to_python(sides[each.name])
        return self.model.from_db(self.database, list(values), list(values.values()))

    def shows(self, name: str) -> bool:
        if self.is_open:
            return True
        if self.subject:  # An entry's message names fields and inline rows.
            return name != "change_message" and (name != "object_repr" or self.subject.has_name)
        return any(name in sight.fields for sight in self._shown_as)

    @cached_property
    def has_name(self) -> bool:
        """Whether the name and keywords that were recorded can give no hidden field away."""
        hidden = [] if self.is_open else [f for f in self.plain if not self.shows(f.name)]
        if any(isinstance(each, CharField | TextField) for each in hidden):
            return False
        return not hidden or self.name == name_from(self._instance, self.plain)

    @cached_property
    def name(self) -> str:
        """From the fields that are shown."""
        return name_from(self._instance, self._shown)

    def answers_to(self, term: str) -> bool:
        if not term or term.removeprefix("#") == self.pk or self.is_open:
            return True
        unique = (vars(self._instance).get(each.attname) for each in self._shown if each.unique)
        texts = [self.name, *(each for each in unique if isinstance(each, str))]
        return any(search_form(term) in search_form(text) for text in texts) or self.has_name

    @cached_property
    def _shown(self) -> list[Any]:
        return [each for each in self.plain if self.shows(each.name)]

    @property
    def _instance(self) -> Any:
        return self.entry if self.subject else self._shown_as[0].instance

    @property
    def _shown_as(self) -> list[Any]:
        return [*self.sights, self.offered] if self.offered else self.sights


@dataclass(eq=False)
class Sight:
    """A row as one page shows it."""

    page: "Page"
    instance: Any
    main: Any  # The object whose page it is, which for an inline row is its parent.
    is_real: bool  # Whether that came from the database.

    @cached_property
    def fields(self) -> set[str]:
        return asking(self.page.fields, self.main) or set()


class Page:
    """A ModelAdmin, or an inline of one."""

    def __init__(
        self, admin: Any, request: Any, may_enter: bool, owner: "Page | None" = None
    ) -> None:
        self.admin, self.model, self.owner = admin, admin.model._meta.concrete_model, owner
        self._request, self.may_enter = request, may_enter
        self._fields: dict[Any, set[str]] = {}

    def covers(self, model: Any) -> bool:
        """False for an heir's page, which has only some of its parent's rows."""
        return issubclass(model, self.model)

    def inlines_of(self, model: Any) -> Iterator["Page"]:
        classes = list(self.admin.inlines)
        if _overrides(self.admin, "get_inlines", "get_inline_instances"):
            with suppress(Exception):  # It may expect an object that has been saved.
                classes += self.admin.get_inlines(self._request, self.admin.model())
            with suppress(Exception):
                classes += map(type, self.admin.get_inline_instances(self._request, None))
        for kind in dict.fromkeys(classes):
            if are_kin(kind.model, model):
                inline = kind(self.admin.model, self.admin.admin_site)
                yield Page(inline, self._request, self.may_enter, self)

    def look(self, rows: list[Row], database: str, by: Any = None) -> dict[Row, Sight | None]:
        """None for a row that it hides. One that it cannot be asked about is left out.

        `by` is the field that the rows' keys are of, if that is not the primary key.
        """
        if not (rows and self._reaches(database)):
            return {}
        present = [row for row in rows if not row.is_absent]
        found = load(self._queryset.using(database), present, by)
        sights: dict[Row, Sight | None] = {}
        if not self._has_every_row and is_superuser(self._request.user):
            others = [row for row in present if row not in found and self.covers(row.model)]
            sights |= dict.fromkeys(load(QuerySet(self.model, using=database), others, by))
        seen = {row: Sight(self, each, each, True) for row, each in found.items()}
        for row in rows if self._has_every_row else ():
            if row not in found and self.covers(row.model):
                seen[row] = Sight(self, row.stand_in, row.stand_in, False)
        shown: Mapping[Row, Sight | None] = self._under_parents(seen) if self.owner else seen
        for row, sight in shown.items():
            if sight and self._permits(sight):
                sights[row] = sight
            elif sight is None or sight.is_real:
                sights[row] = None
        return sights

    def shows_everything(self, model: Any, database: str) -> bool:
        if self.owner or _overrides(self.admin, *_FIELD_HOOKS):
            return False
        if not (self._reaches(database) and self._has_every_row and self._permits_any):
            return False
        named = [
            f for f in plain_fields(model) if f.editable or isinstance(f, CharField | TextField)
        ]
        return all(each.name in self.fields(None) for each in named)

    def fields(self, main: Any) -> set[str]:
        from django.contrib.admin.utils import flatten_fieldsets

        admin, request = self.admin, self._request
        key = main and main.pk
        if not _overrides(admin, *_FORM_HOOKS):  # Or a form would be built for each row.
            excluded = admin.get_exclude(request, main)
            key = excluded and tuple(excluded), tuple(admin.get_readonly_fields(request, main))
            key = repr(key)
        if key not in self._fields:
            names = flatten_fieldsets(admin.get_fieldsets(request, main))
            names += self._links if self.owner else admin.get_list_display(request)
            keys = (each.name for each in self.model._meta.concrete_fields if each.primary_key)
            self._fields[key] = {*keys, *(name for name in names if isinstance(name, str))}
        return self._fields[key]

    def allows(self, verb: str, main: Any, fields: set[str], whole: set[Any]) -> bool:
        """Whether it lets them add, change or delete a row on the page of `main`.

        `whole` has the models of which rows are being added or deleted at the same time.
        """
        from django.contrib.admin.utils import flatten_fieldsets

        admin, request = self.admin, self._request
        arguments = () if verb == "add" and not self.owner else (main,)
        if not getattr(admin, f"has_{verb}_permission")(request, *arguments):
            return False
        parent = self.owner and not self.comes_with(whole) and self.owner.admin
        if parent and not parent.has_change_permission(request, main):
            return False
        if not fields:
            return True
        inputs = {*flatten_fieldsets(admin.get_fieldsets(request, main))}
        inputs -= {*admin.get_readonly_fields(request, main)}
        return fields <= {*inputs, *getattr(admin, "list_editable", ())}

    def locked(self, main: Any) -> set[str]:
        """The fields that this row's own state makes read-only, as a sent invoice's amount."""
        names = {*self.admin.get_readonly_fields(self._request, main)} if main else set()
        if not names:
            return names
        try:
            always = self.admin.get_readonly_fields(self._request, type(main)(pk=main.pk))
        except Exception:  # It may expect a row that has its relations.
            always = self.admin.get_readonly_fields(self._request, None)
        return names - {*always}

    def comes_with(self, models: set[Any]) -> bool:
        """False for an inline whose parent is of none of these."""
        return not self.owner or any(are_kin(self.owner.model, each) for each in models)

    def _under_parents(self, seen: dict[Row, Sight]) -> dict[Row, Sight | None]:
        assert self.owner is not None
        owner, (link, *generic) = self.owner, map(self.model._meta.get_field, self._links)
        by = None if generic or link.target_field.primary_key else link.target_field
        parents: dict[Row, Row] = {}
        for row, sight in seen.items():
            values = vars(sight.instance)
            key = values.get(link.attname)
            kind = model_of(values.get(generic[0].attname)) if generic else owner.model
            if key is not None and kind and are_kin(kind, owner.model):
                parents[row] = row.related(owner.model, key)
        verdicts = owner.look(list(parents.values()), router.db_for_write(owner.model), by)
        sights: dict[Row, Sight | None] = {}
        for row, parent in parents.items():
            if (above := verdicts.get(parent)) and self._is_on_page_of(above.main):
                sights[row] = Sight(self, seen[row].instance, above.main, above.is_real)
            elif parent in verdicts:
                sights[row] = None
        return sights

    def _is_on_page_of(self, parent: Any) -> bool:
        assert self.owner is not None
        if not _overrides(self.owner.admin, "get_inlines", "get_inline_instances"):
            return True
        inlines = self.owner.admin.get_inline_instances(self._request, parent)
        return type(self.admin) in map(type, inlines)

    @cached_property
    def _links(self) -> list[str]:
        """An inline's field that has its parent's key, and for a generic one its parent's type."""
        inline = self.admin
        if hasattr(inline, "ct_field"):
            return [inline.ct_fk_field, inline.ct_field]
        keys = (each for each in self.model._meta.concrete_fields if each.is_relation)
        own = (each.name for each in keys if are_kin(each.related_model, inline.parent_model))
        return [inline.fk_name or next(own)]

    def _permits(self, sight: Sight) -> bool:
        if self._permits_any or not sight.is_real:
            return self._permits_any
        return bool(self.admin.has_view_or_change_permission(self._request, sight.main))

    @cached_property
    def _permits_any(self) -> bool:
        """By those of its methods that are Django's own, which do not look at the object."""
        either, *each = _VIEW_HOOKS
        plain = [getattr(self.admin, name) for name in each if not _overrides(self.admin, name)]
        return not _overrides(self.admin, either) and any(ask(self._request) for ask in plain)

    @cached_property
    def _queryset(self) -> Any:
        queryset = self.admin.get_queryset(self._request).order_by()
        is_used = _overrides(self.admin, *_VIEW_HOOKS, *_FIELD_HOOKS)
        return queryset if is_used else queryset.prefetch_related(None)

    @cached_property
    def _has_every_row(self) -> bool:
        query = self._queryset.query
        return not (query.where or query.combinator or query.distinct_fields)

    def _reaches(self, database: str) -> bool:
        """Asked as for a write, since the rows of a replica are those of its primary."""
        return self.may_enter and self._queryset.select_for_update().db == database


def is_superuser(user: Any) -> bool:
    return bool(user.is_active and getattr(user, "is_superuser", False))


def name_from(instance: Any, fields: list[Any]) -> str:
    """What __str__() makes of these fields alone, with no query. Or else the first short text."""
    model, loaded = instance._meta.model, vars(instance)
    names = {each.name for each in fields}
    own = [f for f in model._meta.concrete_fields if f.name in names or f.primary_key]
    values = {each.attname: loaded[each.attname] for each in own if each.attname in loaded}
    if model.__str__ is not Model.__str__:
        with suppress(Exception), watcher.listening(_refuse):
            return str(model.from_db(instance._state.db, list(values), list(values.values())))
    texts = (values.get(f.attname) for f in own if isinstance(f, CharField) and f.name in names)
    return str(next(filter(None, texts), ""))


def _refuse(*statement: Any) -> None:
    raise RuntimeError("A name needs a field that is hidden, or another row.")


def plain_fields(model: Any) -> list[Any]:
    return [each for each in model._meta.concrete_fields if not is_secret_field(each)]


def load(queryset: Any, rows: list[Row], by: Any = None) -> dict[Row, Any]:
    key_field, wanted = by or queryset.model._meta.pk, defaultdict(list)
    for row in rows if queryset.db in connections else ():
        with suppress(ValidationError, ValueError):  # It is masked, or was another kind of key.
            wanted[key_field.to_python(row.pk)].append(row)
    keys, found = list(wanted), dict[Row, Any]()
    for start in range(0, len(keys), BATCH_SIZE):
        batch = {f"{key_field.name}__in": keys[start : start + BATCH_SIZE]}
        for each in queryset.filter(**batch):
            found |= dict.fromkeys(wanted[getattr(each, key_field.attname)], each)
    return found


def pages_among(admins: list[Page], model: Any) -> list[Page]:
    own = [page for page in admins if are_kin(page.model, model)]
    return [*own, *(inline for page in admins for inline in page.inlines_of(model))]


def are_kin(one: Any, other: Any) -> bool:
    """Whether a key means the same object in both, as in a proxy or an heir."""
    one, other = one._meta.concrete_model, other._meta.concrete_model
    return (issubclass(one, other) or issubclass(other, one)) and root_of(one) is root_of(other)


def root_of(model: Any) -> Any:
    link = model._meta.pk.remote_field
    return root_of(link.model) if link and link.parent_link else model._meta.concrete_model


def model_of(content_type_id: Any) -> Any:
    if content_type_id is None:
        return None
    types: Any = apps.get_model("contenttypes.ContentType").objects
    model = types.get_for_id(content_type_id).model_class()
    return model and model._meta.concrete_model


def _overrides(admin: Any, *names: str) -> bool:
    methods = filter(None, (_method(admin, name) for name in names))
    return any(module_of(each) != "django.contrib.admin.options" for each in methods)


def _method(admin: Any, name: str) -> Any:
    """SimpleHistoryAdmin has view hooks of its own, which do only what Django's do."""
    method: Any = getattr(admin, name, None)
    if name in _VIEW_HOOKS and module_of(method) == "simple_history.admin":
        others = (kind for kind in type(admin).__mro__ if kind.__module__ != method.__module__)
        return next(vars(kind)[name] for kind in others if name in vars(kind))
    return method


def asking(question: Callable[..., T], *arguments: Any) -> T | None:
    """None if the site's code fails, so that one admin hides its own rows and no others."""
    try:
        return question(*arguments)
    except (PermissionDenied, Http404):
        return None
    except DatabaseError:
        raise
    except Exception:
        logger.warning("An admin could not be asked what it shows.", exc_info=True)
        return None
