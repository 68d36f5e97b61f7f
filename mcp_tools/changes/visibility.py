"""Who sees what: a person sees a recorded row, and a field of it, only if the site would show it.

The admins that have the row's model decide, inlines too, and it is enough that one shows the row.
A model with no admin goes by its permission, unless an API has been asked about the row. What no
admin can be asked about, such as a deleted row under a get_queryset() that filters, is for
superusers.

Rows are asked about together, so the number of queries does not grow with theirs.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from django.apps import apps
from django.conf import settings
from django.contrib.auth import get_permission_codename
from django.core.exceptions import ObjectDoesNotExist
from django.db import router
from django.db.models import Q, QuerySet
from django.urls import get_resolver
from django.utils.translation import gettext as _

from mcp_tools import tenants
from mcp_tools.adminsites import routed_sites
from mcp_tools.changes.admin_pages import (
    Page,
    Row,
    asking,
    is_superuser,
    load,
    model_of,
    name_from,
    pages_among,
    plain_fields,
    root_of,
)
from mcp_tools.changes.data import (
    LOG_ENTRY,
    Changes,
    RowChange,
    find_model,
    for_display,
    is_log,
    summary,
)
from mcp_tools.database.search import among
from mcp_tools.models import ToolCall
from mcp_tools.models.audit import Action, Change
from mcp_tools.secrets.policy import secret_fields

VIEW_DETAILS = "mcp_tools.view_call_details"


class Seen(NamedTuple):
    """What one person sees of a call's rows."""

    rows: list[RowChange]  # Those that were asked for, without their hidden fields.
    total: int  # How many rows they may see.
    hidden: Counter[tuple[str, str]]  # How many they may not, by action and model.
    partial: list[bool]  # For each of `rows`, whether it changed in a hidden field.


class Verdict(NamedTuple):
    """What an API says of one row, for someone who has no admin for its model."""

    instance: Any  # None if it does not show them the row.
    fields: set[str]
    may_write: bool | None = None  # None if it leaves that to the model's permission.


Verdicts = dict[tuple[str, str], Verdict]  # By the model's label and the row's key.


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

    def __init__(self, request: Any, verdicts: Verdicts | None = None) -> None:
        self.request, self.user, self._verdicts = request, request.user, verdicts or {}
        self.is_superuser = is_superuser(self.user)
        self._pages: dict[Any, list[Page]] = {}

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
            (model, pk): Row(model._meta.concrete_model, router.db_for_write(model), pk)
            for model, pk in objects
        }
        self._ask(list(rows.values()))
        stored = _load_any([row for row in rows.values() if row.is_open])
        names = {}
        for reference, row in rows.items():
            if row in stored:
                names[reference] = name_from(stored[row], row.plain)
            elif any(sight.is_real for sight in row.sights):
                names[reference] = row.name
        return names

    def admins_of(self, model: Any) -> list[Page]:
        """Those that they may enter, and that have all of its rows."""
        return [page for page in self._pages_of(model) if page.covers(model) and page.may_enter]

    def may_make(self, changes: list[RowChange], *, must_see: bool) -> list[bool]:
        """Whether the site would let them add, change or delete each row, as it has yet to be.

        With `must_see`, all but superusers must also see the row, and be able to edit each field.
        Without it, they are refused only a field that the row's own state has made read-only.
        """
        rows = _rows_of(changes, rehearsed=True)
        steps = [(row, _verb(each)) for row, each in zip(rows, changes, strict=True)]
        whole = {row.model for row, verb in steps if verb != "change"}
        tags = {}
        for index, row in enumerate(rows):  # To tag an object is to change it.
            if hasattr(row.model, "tag_model") and (tagged := _tagged_by(row)):
                tag = row.model.tag_model(), str(vars(row.stand_in).get("tag_id")), steps[index][1]
                steps[index] = tags[tag] = tagged[0], "add" if tagged[0].is_absent else "change"
        # Whoever may do that may make a new tag, so one comes and goes with its link.
        steps = [tags.get((row.model, row.pk, verb), (row, verb)) for row, verb in steps]
        self._ask(rows := [row for row, verb in steps])
        stored = _load_any([row for row in rows if self.is_superuser and not row.sights])
        is_strict = must_see and not self.is_superuser

        def is_allowed(row: Row, verb: str) -> bool:
            meta, pages = row.model._meta, self.admins_of(row.model)
            if is_strict and not row.is_visible:
                return False
            if not pages:
                verdict = self._verdicts.get((meta.label, row.pk))
                if verdict and verdict.may_write is not None:
                    return verdict.may_write
                codename = get_permission_codename(verb, meta)
                return bool(self.user.has_perm(f"{meta.app_label}.{codename}"))
            is_edit = verb == "change" and not self.is_superuser
            edited = {each["name"] for each in row.recorded if is_edit}
            needed = {name for name in edited if is_strict and meta.get_field(name).editable}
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
            for page, main in asked if edited else ():
                needed |= edited & (asking(page.locked, main) or set())
            return any(asking(page.allows, verb, main, needed, whole) for page, main in asked)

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
        keys, there = defaultdict[Row, list[int]](list), dict[str, Row]()
        for key, pk in changes.exclude(deleted).values_list("pk", "object_pk"):
            keys[there.get(pk) or there.setdefault(pk, Row(model, database, pk))].append(key)
        for key, pk, fields in changes.filter(deleted).values_list("pk", "object_pk", "fields"):
            keys[Row(model, database, pk, fields, is_absent=True)].append(key)
        self._ask(list(keys))
        return [key for row in keys if row.is_visible and row.answers_to(name) for key in keys[row]]

    def _sees_every(self, model: Any, database: str) -> bool:
        """Whether they see every row of this model, and all that a name can be made of."""
        if not (pages := [page for page in self._pages_of(model) if page.covers(model)]):
            return self._has_permission(model)
        return any(asking(page.shows_everything, model, database) for page in pages)

    def _ask(self, rows: list[Row]) -> None:
        groups = defaultdict(list)
        for row in rows:
            groups[row.model, row.database].append(row)
        for (model, database), group in groups.items():
            plain = plain_fields(model) if model else []
            for row in group:
                row.plain = plain
            if model and model._meta.label == LOG_ENTRY:
                group = self._ask_about_objects(group, database)
            pages, refused = self._pages_of(model), set()
            for page in pages:
                for row, sight in (asking(page.look, group, database) or {}).items():
                    if sight:
                        row.sights.append(sight)
                    else:
                        refused.add(row)
            has_admin = any(page.covers(model) for page in pages)
            is_open = self.is_superuser if has_admin else self._has_permission(model)
            for row in group:
                row.is_open = is_open and not (has_admin and (row.sights or row in refused))
                if model and (verdict := self._verdicts.get((model._meta.label, row.pk))):
                    is_shown = verdict.instance is not None and not row.is_absent
                    row.is_open, row.offered = False, verdict if is_shown else None
        self._ask_about_tagged(rows, [row for row in rows if hasattr(row.model, "tag_model")])

    def _ask_about_tagged(self, rows: list[Row], links: list[Row]) -> None:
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

    def _ask_about_objects(self, entries: list[Row], database: str) -> list[Row]:
        """An entry of the admin's log is as visible as its object. This gives those with none."""
        every: Any = QuerySet(entries[0].model, using=database)
        stored = load(every, [row for row in entries if not row.is_absent])
        for row in entries:
            row.entry = stored.get(row) or row.stand_in
            with suppress(ObjectDoesNotExist):
                kind = model_of(vars(row.entry).get("content_type_id"))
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

    def _pages_of(self, model: Any) -> list[Page]:
        if model is None or not apps.is_installed("django.contrib.admin"):
            return []
        if model not in self._pages:
            routed, others = self._admins
            # Apps register with the default site, also in a project that serves only its own.
            self._pages[model] = pages_among(routed, model) or pages_among(others, model)
        return self._pages[model]

    @cached_property
    def _admins(self) -> tuple[list[Page], list[Page]]:
        """Those of the sites that have URLs, and the rest."""
        from django.contrib.admin.sites import all_sites

        urlconfs = {getattr(self.request, "urlconf", None), getattr(settings, "ROOT_URLCONF", None)}
        served = {site for each in urlconfs if each for site in routed_sites(get_resolver(each))}
        routed, others = list[Page](), list[Page]()
        for site in list(all_sites):
            may_enter = bool(asking(site.has_permission, self.request))
            for model in filter(site.is_registered, apps.get_models()):
                page = Page(site.get_model_admin(model), self.request, may_enter)
                (routed if site in served else others).append(page)
        return routed, others


def _rows_of(changes: list[RowChange], rehearsed: bool) -> list[Row]:
    gone = Action.CREATED if rehearsed else Action.DELETED
    models = {label: find_model(label) for label in {each["model"] for each in changes}}
    rows, absent = [], dict[tuple[Any, str], Row]()
    for each in changes:
        model, is_absent = models[each["model"]], each["action"] == gone
        rows.append(Row(model, each["database"], each["pk"], each["fields"], is_absent, absent))
        if model and is_absent:
            absent[root_of(model), each["pk"]] = rows[-1]
    return rows


def _tagged_by(link: Row) -> tuple[Row, str] | None:
    """The object that one of django-taggit's links is on, and the name of its field."""
    values, meta = vars(link.stand_in), link.model._meta
    try:
        if key := values.get("content_object_id"):
            model = meta.get_field("content_object").related_model
        else:
            model, key = model_of(values.get("content_type_id")), values.get("object_id")
    except ObjectDoesNotExist:
        return None
    fields = model._meta.many_to_many if model else ()
    names = [each.name for each in fields if each.remote_field.through is link.model]
    return (link.related(model, key), names[0]) if names else None


def _seen(changes: list[RowChange], rows: list[Row], window: slice) -> Seen:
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


def _load_any(rows: list[Row]) -> dict[Row, Any]:
    """Whatever an admin or a manager hides."""
    groups, found = defaultdict(list), dict[Row, Any]()
    for row in rows:
        if not (row.is_absent or row.model._meta.is_composite_pk):
            groups[row.model, row.database].append(row)
    for (model, database), group in groups.items():
        found |= load(QuerySet(model, using=database), group)
    return found


def _verb(change: RowChange) -> str:
    """As a permission has it."""
    return {Action.CREATED.value: "add", Action.DELETED.value: "delete"}.get(
        change["action"], "change"
    )
