"""Who sees what: a person sees a recorded row, and a field of it, only if the site would show it.

The admins that have the row's model decide, inlines too, and it is enough that one shows the row.
A model with no admin goes by its permission. What no admin can be asked about, such as a deleted
row under a get_queryset() that filters, is for superusers.

Rows are asked about together, so the number of queries does not grow with theirs.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from django.apps import apps
from django.conf import settings
from django.contrib.auth import get_permission_codename
from django.core.exceptions import ObjectDoesNotExist, PermissionDenied, ValidationError
from django.db import Error as DatabaseError
from django.db import connections, router
from django.db.models import CharField, Model, Q, QuerySet, TextField
from django.http import Http404
from django.urls import get_resolver
from django.utils.translation import gettext as _

from mcp_tools import tenants
from mcp_tools.adminsites import routed_sites
from mcp_tools.changes.data import (
    LOG_ENTRY,
    Changes,
    RowChange,
    find_model,
    for_display,
    is_log,
    summary,
)
from mcp_tools.database import watcher
from mcp_tools.database.search import among, search_form
from mcp_tools.models import ToolCall
from mcp_tools.models.audit import Action, Change
from mcp_tools.secrets.policy import is_secret_field, secret_fields

T = TypeVar("T")

VIEW_DETAILS = "mcp_tools.view_call_details"
BATCH_SIZE = 900  # Older SQLite takes 999 parameters.

_FORM_HOOKS = ("get_fieldsets", "get_fields", "get_form", "get_formset")
_FIELD_HOOKS = (*_FORM_HOOKS, "get_exclude", "get_readonly_fields")
_VIEW_HOOKS = ("has_view_or_change_permission", "has_view_permission", "has_change_permission")

logger = logging.getLogger("mcp_tools")


class Seen(NamedTuple):
    """What one person sees of a call's rows."""

    rows: list[RowChange]  # Those that were asked for, without their hidden fields.
    total: int  # How many rows they may see.
    hidden: Counter[tuple[str, str]]  # How many they may not, by action and model.
    partial: list[bool]  # For each of `rows`, whether it changed in a hidden field.


def hidden_subjects(seen: Seen) -> list[str]:
    """The labels of the models whose hidden rows are more than a log's copy of another."""
    return sorted({label for action, label in seen.hidden if not is_log(find_model(label))})


def describe_hidden(seen: Seen) -> str:
    return _("Hidden from you: %s.") % summary(seen.hidden) if seen.hidden else ""


def masked(shown: list[RowChange], every: list[RowChange], **options: Any) -> list[RowChange]:
    """for_display() of some rows of a rehearsal. They may repeat a secret of any of its rows."""
    models = {label: find_model(label) for label in {row["model"] for row in every}}
    holders = {label for label, model in models.items() if model and secret_fields(model)}
    rows = [*shown, *(row for row in every if row["model"] in holders)]
    changes = for_display(Changes(rows=rows, unlisted=[], complete=True), **options)
    return changes["rows"][: len(shown)]


class Viewer:
    """The user of a request that has been through the site's middleware."""

    def __init__(self, request: Any) -> None:
        self.request, self.user = request, request.user
        self.is_superuser = self.user.is_active and getattr(self.user, "is_superuser", False)
        self._pages: dict[Any, list[_Page]] = {}

    def sees_details(self, call: Any) -> bool:
        """The arguments and error text of a ToolCall or a StoredCall."""
        return self.is_own(call) or bool(self.user.has_perm(VIEW_DETAILS))

    def is_own(self, call: Any) -> bool:
        return call.user_id is not None and call.user_id == self.user.pk

    def with_details(self) -> Q | None:
        """The calls of which sees_details() is true, or None for all."""
        return None if self.user.has_perm(VIEW_DETAILS) else Q(user=self.user.pk)

    def see(
        self, *calls: list[RowChange], window: slice = slice(None), rehearsed: bool = False
    ) -> list[Seen]:
        """For the rows of each call. `window` is of those that they may see."""
        groups = [_rows_of(changes, rehearsed) for changes in calls]
        self._ask(list(chain(*groups)))
        return [_seen(*pair, window) for pair in zip(calls, groups, strict=True)]

    def names(self, objects: Iterable[tuple[Any, str]]) -> dict[tuple[Any, str], str]:
        """By model and primary key, for those that are there and that they may see."""
        rows = {
            (model, pk): _Row(model._meta.concrete_model, router.db_for_write(model), pk)
            for model, pk in objects
        }
        self._ask(list(rows.values()))
        stored = _load_any([row for row in rows.values() if row.is_open])
        names = {}
        for reference, row in rows.items():
            if row in stored:
                names[reference] = _name(stored[row], row.plain)
            elif any(sight.is_real for sight in row.sights):
                names[reference] = row.name
        return names

    def may_make(self, changes: list[RowChange], *, must_see: bool) -> list[bool]:
        """Whether the site would let them add, change or delete each row, as it has yet to be.

        With `must_see`, all but superusers must also see the row, and be able to edit each field.
        """
        rows = _rows_of(changes, rehearsed=True)
        steps = [(row, _verb(each)) for row, each in zip(rows, changes, strict=True)]
        whole = {row.model for row, verb in steps if verb != "change"}
        for index, row in enumerate(rows):  # To tag an object is to change it.
            if hasattr(row.model, "tag_model") and (tagged := _tagged_by(row)):
                steps[index] = tagged[0], "add" if tagged[0].is_absent else "change"
        self._ask(rows := [row for row, verb in steps])
        stored = _load_any([row for row in rows if self.is_superuser and not row.sights])
        is_strict = must_see and not self.is_superuser

        def is_allowed(row: _Row, verb: str) -> bool:
            meta = row.model._meta
            pages = [p for p in self._pages_of(row.model) if p.covers(row.model) and p.may_enter]
            if is_strict and not row.is_visible:
                return False
            if not pages:
                codename = get_permission_codename(verb, meta)
                return bool(self.user.has_perm(f"{meta.app_label}.{codename}"))
            edited = [each["name"] for each in row.recorded if is_strict and verb == "change"]
            needed = {name for name in edited if meta.get_field(name).editable}
            if row.sights:
                asked = [
                    (sight.page, sight.main if sight.is_real else None) for sight in row.sights
                ]
            else:  # A row that is not there yet, or that only a superuser may touch unseen.
                asked = [
                    (page, None if page.owner else stored.get(row))
                    for page in pages
                    if self.is_superuser or (verb == "add" and page.comes_with(whole))
                ]
            return any(_asking(page.allows, verb, main, needed, whole) for page, main in asked)

        return [is_allowed(*step) for step in steps]

    def narrow(self, changes: QuerySet[Change], name: str) -> QuerySet[Change]:
        """Of those that a search matched, the ones that it would match by what this person sees."""
        test, keys = Q(pk__in=[]), list[int]()
        if tenants.shares_tables():
            changes = changes.filter(call__in=ToolCall.objects.all())
        for label, database in changes.order_by().values_list("model", "database").distinct():
            if label == LOG_ENTRY:  # Its name is that of its object, which is searched itself.
                continue
            own = Q(model=label, database=database)
            if self._sees_every(find_model(label), database):
                test |= own
            else:
                keys += self._matching(changes.filter(own), label, database, name)
        return changes.filter(test | among("pk", keys))

    def _matching(
        self, changes: QuerySet[Change], label: str, database: str, name: str
    ) -> list[int]:
        model, deleted = find_model(label), Q(action=Action.DELETED)
        if not (self.is_superuser or self._has_permission(model) or self._pages_of(model)):
            return []
        keys, there = defaultdict[_Row, list[int]](list), dict[str, _Row]()
        for key, pk in changes.exclude(deleted).values_list("pk", "object_pk"):
            keys[there.get(pk) or there.setdefault(pk, _Row(model, database, pk))].append(key)
        for key, pk, fields in changes.filter(deleted).values_list("pk", "object_pk", "fields"):
            keys[_Row(model, database, pk, fields, is_absent=True)].append(key)
        self._ask(list(keys))
        return [key for row in keys if row.is_visible and row.answers_to(name) for key in keys[row]]

    def _sees_every(self, model: Any, database: str) -> bool:
        """Whether they see every row of this model, and all that a name can be made of."""
        if not (pages := [page for page in self._pages_of(model) if page.covers(model)]):
            return self._has_permission(model)
        return any(_asking(page.shows_everything, model, database) for page in pages)

    def _ask(self, rows: list["_Row"]) -> None:
        groups = defaultdict(list)
        for row in rows:
            groups[row.model, row.database].append(row)
        for (model, database), group in groups.items():
            plain = _plain(model) if model else []
            for row in group:
                row.plain = plain
            if model and model._meta.label == LOG_ENTRY:
                group = self._ask_about_objects(group, database)
            pages, refused = self._pages_of(model), set()
            for page in pages:
                for row, sight in (_asking(page.look, group, database) or {}).items():
                    if sight:
                        row.sights.append(sight)
                    else:
                        refused.add(row)
            has_admin = any(page.covers(model) for page in pages)
            is_open = self.is_superuser if has_admin else self._has_permission(model)
            for row in group:
                row.is_open = is_open and not (has_admin and (row.sights or row in refused))
        self._ask_about_tagged(rows, [row for row in rows if hasattr(row.model, "tag_model")])

    def _ask_about_tagged(self, rows: list["_Row"], links: list["_Row"]) -> None:
        """django-taggit's rows are shown as a field of the object that has the tag."""
        owners = {link: found for link in links if (found := _tagged_by(link))}
        if owners:
            self._ask([owner for owner, name in owners.values()])
        tags = set()
        for link, (owner, name) in owners.items():
            if owner.is_visible and owner.shows(name):
                link.is_open = True
                tags.add((link.model.tag_model(), str(vars(link.stand_in).get("tag_id"))))
        for row in rows if tags else ():
            row.is_open = row.is_open or (row.model, row.pk) in tags

    def _ask_about_objects(self, entries: list["_Row"], database: str) -> list["_Row"]:
        """An entry of the admin's log is as visible as its object. This gives those with none."""
        every: Any = QuerySet(entries[0].model, using=database)
        stored = _load(every, [row for row in entries if not row.is_absent])
        for row in entries:
            row.entry = stored.get(row) or row.stand_in
            with suppress(ObjectDoesNotExist):
                kind = _model_of(vars(row.entry).get("content_type_id"))
                row.subject = kind and row.related(kind, vars(row.entry).get("object_id"))
        self._ask([row.subject for row in entries if row.subject])
        for row in entries:
            row.is_open = bool(row.subject and row.subject.is_visible and self.is_superuser)
        return [row for row in entries if not row.subject]

    def _has_permission(self, model: Any) -> bool:
        if model is None:  # It has left the code, and its permissions mean nothing any more.
            return bool(self.is_superuser)
        names = (get_permission_codename(action, model._meta) for action in ("view", "change"))
        return any(self.user.has_perm(f"{model._meta.app_label}.{name}") for name in names)

    def _pages_of(self, model: Any) -> list["_Page"]:
        if model is None or not apps.is_installed("django.contrib.admin"):
            return []
        if model not in self._pages:
            routed, others = self._admins
            # Apps register with the default site, also in a project that serves only its own.
            self._pages[model] = _pages_among(routed, model) or _pages_among(others, model)
        return self._pages[model]

    @cached_property
    def _admins(self) -> tuple[list["_Page"], list["_Page"]]:
        """Those of the sites that have URLs, and the rest."""
        from django.contrib.admin.sites import all_sites

        urlconfs = {getattr(self.request, "urlconf", None), getattr(settings, "ROOT_URLCONF", None)}
        served = {site for each in urlconfs if each for site in routed_sites(get_resolver(each))}
        routed, others = list[_Page](), list[_Page]()
        for site in list(all_sites):
            may_enter = bool(_asking(site.has_permission, self.request))
            for model in filter(site.is_registered, apps.get_models()):
                page = _Page(site.get_model_admin(model), self, may_enter)
                (routed if site in served else others).append(page)
        return routed, others


@dataclass(eq=False)
class _Row:
    model: Any  # None if it has left the code.
    database: str
    pk: str
    recorded: list[Any] = field(default_factory=list)
    is_absent: bool = False  # Deleted, or only rehearsed. Another row may have its key by now.
    absent: dict[tuple[Any, str], "_Row"] = field(default_factory=dict)  # Those of the same call.
    sights: list["_Sight"] = field(default_factory=list)
    plain: list[Any] = field(default_factory=list)  # Its model's fields that are not secret.
    is_open: bool = False  # Whether they see it whole, with no admin's word.
    entry: Any = (
        None  # For an entry of the admin's log: the instance, and the row that it is about.
    )
    subject: "_Row | None" = None

    @property
    def is_visible(self) -> bool:
        return self.subject.is_visible if self.subject else self.is_open or bool(self.sights)

    def related(self, model: Any, key: Any) -> "_Row":
        if gone := self.absent.get((_root(model), str(key))):
            return _Row(gone.model, gone.database, gone.pk, gone.recorded, True, self.absent)
        return _Row(model, router.db_for_write(model), str(key), absent=self.absent)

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
        return any(name in sight.fields for sight in self.sights)

    @cached_property
    def has_name(self) -> bool:
        """Whether the name and keywords that were recorded can give no hidden field away."""
        hidden = [] if self.is_open else [f for f in self.plain if not self.shows(f.name)]
        if any(isinstance(each, CharField | TextField) for each in hidden):
            return False
        return not hidden or self.name == _name(self._instance, self.plain)

    @cached_property
    def name(self) -> str:
        """From the fields that are shown."""
        return _name(self._instance, self._shown)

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
        return self.entry if self.subject else self.sights[0].instance


@dataclass(eq=False)
class _Sight:
    """A row as one page shows it."""

    page: "_Page"
    instance: Any
    main: Any  # The object whose page it is, which for an inline row is its parent.
    is_real: bool  # Whether that came from the database.

    @cached_property
    def fields(self) -> set[str]:
        return _asking(self.page.fields, self.main) or set()


class _Page:
    """A ModelAdmin, or an inline of one."""

    def __init__(
        self, admin: Any, viewer: Viewer, may_enter: bool, owner: "_Page | None" = None
    ) -> None:
        self.admin, self.model, self.owner = admin, admin.model._meta.concrete_model, owner
        self._viewer, self._request, self.may_enter = viewer, viewer.request, may_enter
        self._fields: dict[Any, set[str]] = {}

    def covers(self, model: Any) -> bool:
        """False for an heir's page, which has only some of its parent's rows."""
        return issubclass(model, self.model)

    def inlines_of(self, model: Any) -> Iterator["_Page"]:
        classes = list(self.admin.inlines)
        if _overrides(self.admin, "get_inlines", "get_inline_instances"):
            with suppress(Exception):  # It may expect an object that has been saved.
                classes += self.admin.get_inlines(self._request, self.admin.model())
            with suppress(Exception):
                classes += map(type, self.admin.get_inline_instances(self._request, None))
        for kind in dict.fromkeys(classes):
            if _are_kin(kind.model, model):
                inline = kind(self.admin.model, self.admin.admin_site)
                yield _Page(inline, self._viewer, self.may_enter, self)

    def look(self, rows: list[_Row], database: str, by: Any = None) -> dict[_Row, _Sight | None]:
        """None for a row that it hides. One that it cannot be asked about is left out.

        `by` is the field that the rows' keys are of, if that is not the primary key.
        """
        if not (rows and self._reaches(database)):
            return {}
        present = [row for row in rows if not row.is_absent]
        found = _load(self._queryset.using(database), present, by)
        sights: dict[_Row, _Sight | None] = {}
        if not self._has_every_row and self._viewer.is_superuser:
            others = [row for row in present if row not in found and self.covers(row.model)]
            sights |= dict.fromkeys(_load(QuerySet(self.model, using=database), others, by))
        seen = {row: _Sight(self, each, each, True) for row, each in found.items()}
        for row in rows if self._has_every_row else ():
            if row not in found and self.covers(row.model):
                seen[row] = _Sight(self, row.stand_in, row.stand_in, False)
        shown: Mapping[_Row, _Sight | None] = self._under_parents(seen) if self.owner else seen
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
        named = [f for f in _plain(model) if f.editable or isinstance(f, CharField | TextField)]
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

    def comes_with(self, models: set[Any]) -> bool:
        """False for an inline whose parent is of none of these."""
        return not self.owner or any(_are_kin(self.owner.model, each) for each in models)

    def _under_parents(self, seen: dict[_Row, _Sight]) -> dict[_Row, _Sight | None]:
        assert self.owner is not None
        owner, (link, *generic) = self.owner, map(self.model._meta.get_field, self._links)
        by = None if generic or link.target_field.primary_key else link.target_field
        parents: dict[_Row, _Row] = {}
        for row, sight in seen.items():
            values = vars(sight.instance)
            key = values.get(link.attname)
            kind = _model_of(values.get(generic[0].attname)) if generic else owner.model
            if key is not None and kind and _are_kin(kind, owner.model):
                parents[row] = row.related(owner.model, key)
        verdicts = owner.look(list(parents.values()), router.db_for_write(owner.model), by)
        sights: dict[_Row, _Sight | None] = {}
        for row, parent in parents.items():
            if (above := verdicts.get(parent)) and self._is_on_page_of(above.main):
                sights[row] = _Sight(self, seen[row].instance, above.main, above.is_real)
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
        own = (each.name for each in keys if _are_kin(each.related_model, inline.parent_model))
        return [inline.fk_name or next(own)]

    def _permits(self, sight: _Sight) -> bool:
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


def _rows_of(changes: list[RowChange], rehearsed: bool) -> list[_Row]:
    gone = Action.CREATED if rehearsed else Action.DELETED
    models = {label: find_model(label) for label in {each["model"] for each in changes}}
    rows, absent = [], dict[tuple[Any, str], _Row]()
    for each in changes:
        model, is_absent = models[each["model"]], each["action"] == gone
        rows.append(_Row(model, each["database"], each["pk"], each["fields"], is_absent, absent))
        if model and is_absent:
            absent[_root(model), each["pk"]] = rows[-1]
    return rows


def _tagged_by(link: _Row) -> tuple[_Row, str] | None:
    """The object that one of django-taggit's links is on, and the name of its field."""
    values, meta = vars(link.stand_in), link.model._meta
    try:
        if key := values.get("content_object_id"):
            model = meta.get_field("content_object").related_model
        else:
            model, key = _model_of(values.get("content_type_id")), values.get("object_id")
    except ObjectDoesNotExist:
        return None
    fields = model._meta.many_to_many if model else ()
    names = [each.name for each in fields if each.remote_field.through is link.model]
    return (link.related(model, key), names[0]) if names else None


def _seen(changes: list[RowChange], rows: list[_Row], window: slice) -> Seen:
    pairs = list(zip(changes, rows, strict=True))
    visible = [(change, row) for change, row in pairs if row.is_visible]
    hidden = Counter((each["action"], each["model"]) for each, row in pairs if not row.is_visible)
    seen = Seen([], len(visible), hidden, [])
    for change, row in visible[window]:
        shown = change.copy()
        shown["fields"] = [each for each in change["fields"] if row.shows(each["name"])]
        if not (row.is_open or (change["name"] and row.has_name)):
            shown["name"], shown["keywords"] = row.name, ""
        seen.rows.append(shown)
        seen.partial.append(len(shown["fields"]) < len(change["fields"]))
    return seen


def _name(instance: Any, fields: list[Any]) -> str:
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


def _plain(model: Any) -> list[Any]:
    return [each for each in model._meta.concrete_fields if not is_secret_field(each)]


def _load(queryset: Any, rows: list[_Row], by: Any = None) -> dict[_Row, Any]:
    key_field, wanted = by or queryset.model._meta.pk, defaultdict(list)
    for row in rows if queryset.db in connections else ():
        with suppress(ValidationError, ValueError):  # It is masked, or was another kind of key.
            wanted[key_field.to_python(row.pk)].append(row)
    keys, found = list(wanted), dict[_Row, Any]()
    for start in range(0, len(keys), BATCH_SIZE):
        batch = {f"{key_field.name}__in": keys[start : start + BATCH_SIZE]}
        for each in queryset.filter(**batch):
            found |= dict.fromkeys(wanted[getattr(each, key_field.attname)], each)
    return found


def _load_any(rows: list[_Row]) -> dict[_Row, Any]:
    """Whatever an admin or a manager hides."""
    groups, found = defaultdict(list), dict[_Row, Any]()
    for row in rows:
        if not (row.is_absent or row.model._meta.is_composite_pk):
            groups[row.model, row.database].append(row)
    for (model, database), group in groups.items():
        found |= _load(QuerySet(model, using=database), group)
    return found


def _verb(change: RowChange) -> str:
    """As a permission has it."""
    return {Action.CREATED.value: "add", Action.DELETED.value: "delete"}.get(
        change["action"], "change"
    )


def _pages_among(admins: list[_Page], model: Any) -> list[_Page]:
    own = [page for page in admins if _are_kin(page.model, model)]
    return [*own, *(inline for page in admins for inline in page.inlines_of(model))]


def _are_kin(one: Any, other: Any) -> bool:
    """Whether a key means the same object in both, as in a proxy or an heir."""
    one, other = one._meta.concrete_model, other._meta.concrete_model
    return (issubclass(one, other) or issubclass(other, one)) and _root(one) is _root(other)


def _root(model: Any) -> Any:
    link = model._meta.pk.remote_field
    return _root(link.model) if link and link.parent_link else model._meta.concrete_model


def _model_of(content_type_id: Any) -> Any:
    if content_type_id is None:
        return None
    types: Any = apps.get_model("contenttypes.ContentType").objects
    model = types.get_for_id(content_type_id).model_class()
    return model and model._meta.concrete_model


def _overrides(admin: Any, *names: str) -> bool:
    methods = filter(None, (getattr(admin, name, None) for name in names))
    return any(getattr(m, "__module__", "") != "django.contrib.admin.options" for m in methods)


def _asking(question: Callable[..., T], *arguments: Any) -> T | None:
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
