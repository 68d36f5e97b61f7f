"""An admin's list as a table, with what each row's page shows, and a table for each inline.

A page is opened for one row. It stands for the others only if the site's code cannot tell them
apart, and if reading that row without its page gives the same values. Otherwise each is viewed.
"""

import copy
import inspect
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache, partial
from typing import Any
from urllib.parse import urlencode

from django import forms
from django.contrib.admin import AdminSite, ModelAdmin, options
from django.contrib.admin.utils import flatten_fieldsets, lookup_field
from django.contrib.admin.views.main import PAGE_VAR, ChangeList
from django.core.paginator import Paginator
from django.db.models import ForeignKey, ManyToManyField, prefetch_related_objects

from mcp_tools.declarations.context import Context
from mcp_tools.declarations.tools import Tool
from mcp_tools.exceptions import ToolError
from mcp_tools.modeladmin.pages import Page, get, open_page
from mcp_tools.modeladmin.records import (
    PAGE_URL,
    ViewTool,
    cell,
    form_on,
    inlines_on,
    key_for,
    names_on,
    plain,
    record_on,
    related,
)
from mcp_tools.modeladmin.secrets import is_secret_input
from mcp_tools.protocol import JSON
from mcp_tools.schemas.choices import followed_by_str
from mcp_tools.schemas.submissions import key_of
from mcp_tools.secrets.policy import is_secret_path
from mcp_tools.site.middleware import own_middleware
from mcp_tools.site.passes import SitePass
from mcp_tools.site.requests import SiteRequest
from mcp_tools.sources.querydicts import Reads, watch_query
from mcp_tools.sources.tables import (
    Failed,
    Field,
    GoesByPage,
    Layout,
    Listing,
    Reader,
    as_stored,
    can_stream,
    has_real_secrets,
    model_field,
    refuse_paging,
)
from mcp_tools.stock import UnknownRow, is_stock

SAMPLES = 3

Read = Callable[[list[Any]], list[Any]]  # One key's value for each of some rows.

# What builds a list's page, and a row's. Code of the site's in one of these may do anything to it.
_LIST_METHODS = ("changelist_view", "get_changelist_instance", "get_paginator")
_PAGE_METHODS = (
    "change_view",
    "changeform_view",
    "_changeform_view",
    "render_change_form",
    "get_object",
    "_create_formsets",
    "get_formset_kwargs",
    "get_inline_formsets",
)
_FORMSET_METHODS = (
    "__init__",
    "get_queryset",
    "_construct_form",
    "get_form_kwargs",
    "add_fields",
    "forms",
    "initial_forms",
    "initial_form_count",
)
# What the admin is asked about a list, and about each row.
_LIST_HOOKS = (
    "has_view_or_change_permission",
    "get_queryset",
    "get_list_display",
    "get_list_filter",
    "get_changelist",
)
_ROW_HOOKS = (
    "has_view_or_change_permission",
    "has_view_permission",
    "has_change_permission",
    "get_fieldsets",
    "get_readonly_fields",
)
_URL_ATTRIBUTES = {"path", "path_info", "resolver_match", "META", "environ"}


@dataclass(frozen=True)
class AdminSource:
    handler: Any  # The ListTool.

    @property
    def model(self) -> Any:
        return self.handler.model

    def open(self, reader: Reader, tool: Tool, arguments: JSON) -> Listing:
        refuse_paging(arguments, ("page", "limit"))
        opening = _Opening(self.handler, reader, tool, arguments)
        return opening.listing()


class _Opening:
    def __init__(self, handler: Any, reader: Reader, tool: Tool, arguments: JSON) -> None:
        self._handler, self._reader, self._tool = handler, reader, tool
        self._admin, self._arguments = handler.admin, arguments
        self._reads: dict[str, Read] = {}
        self._layout = _layout_of(handler.model, self._reads)
        self._viewer = reader.find(lambda h: isinstance(h, ViewTool) and h.admin is self._admin)
        self._rows: Any = None  # The list's queryset, if it can be streamed.
        self._samples: list[Any] = []
        self._columns: JSON = {}
        self._twin = ""

    def listing(self) -> Listing:
        reader, layout = self._reader, self._layout
        count = None
        if not reader.may_stream:  # First, as that code may refuse it.
            count = reader.call(self._tool, self._arguments).get("count")
        query = reader.run(self._tool, partial(self._handler.query_for, self._arguments))
        few = SAMPLES if _has_stock(self._admin, *_LIST_METHODS) else None
        found, records = self._on_list(query, self._read_list, few)
        rows = self._rows = self._rows if self._are_pages_alike(query, found) else None
        if query and not records:  # The columns are those of its other rows.
            with suppress(Failed):
                _, records = self._on_list({}, self._read_list, few)
            self._rows = rows
        if not reader.may_stream:  # What that code leaves out may be anything.
            records, self._rows = [], None
        layout.is_complete = self._viewer is None and reader.may_stream
        records += self._read_view()

        return Listing(
            layout,
            self._pages,
            found if reader.may_stream else count,
            records,
            view=self._view if self._viewer else None,
            stream=None if self._rows is None else partial(self._stream, query),
        )

    def _on_list(self, query: Any, read: Callable[[Page, Any], Any], limit: int | None) -> Any:
        return self._reader.run(self._tool, lambda c: self._handler.open(query, c, read, limit))

    def _stream(self, query: Any, work: Callable[[Any], None]) -> None:
        def read(page: Page, changelist: Any) -> Reads:
            reads = watch_query(page.request)
            work(changelist.queryset)
            return reads

        if PAGE_VAR in self._on_list(query, read, 0):
            raise GoesByPage

    def _are_pages_alike(self, query: Any, count: int) -> bool:
        """Middleware may refuse a later page, or show less on it."""
        last = math.ceil(count / self._admin.list_per_page)
        if self._rows is None or last < 2 or not own_middleware():
            return True
        query = {**query, PAGE_VAR: [str(last)]}

        def ignores_number(context: Context) -> bool:
            return not _middleware_reads(PAGE_VAR, self._handler.url(), query, context)

        def is_alike(page: Page, changelist: Any) -> bool:
            return (
                (changelist.page_num, changelist.result_count) == (last, count)
                and self._handler.columns(changelist).keys() == self._columns.keys()
                and _pages_its_queryset(changelist, self._admin)
            )

        with suppress(Failed):
            if self._reader.run(self._tool, ignores_number):
                return bool(self._on_list(query, is_alike, None))
        return False

    def _pages(self) -> Iterator[list[JSON]]:
        arguments = self._arguments
        while arguments is not None:
            page = self._reader.call(self._tool, arguments)
            if not (rows := page["results"]):
                return
            yield [{"__str__": row.get(self._twin), **row} for row in rows] if self._twin else rows
            arguments = page["next"] and {**self._arguments, "page": page["next"]["page"]}

    def _view(self, listed: JSON) -> JSON | None:
        assert self._viewer is not None
        record = self._reader.view(self._viewer, {"id": listed.get("id")})
        return record and _without_noise(record, self._layout)

    def _read_list(self, page: Page, changelist: Any) -> tuple[int, list[JSON]]:
        reads = watch_query(page.request)  # Not a copy: the site's code may have kept the request.
        self._samples = list(changelist.result_list[:SAMPLES])
        self._columns = columns = self._handler.columns(changelist)
        self._twin = self._handler.twin_of_str(columns)
        for key, (_, name) in columns.items():
            if key not in ("id", "pk"):
                self._layout.fields[key] = _cell_field(key, name, self._admin, self._samples)
                self._reads[key] = partial(_cells, name, self._admin)
        records = _show(self._reads, self._samples, self._reads)
        if is_plain := _pages_its_queryset(changelist, self._admin) and _is_bare(page, self._admin):
            _ask_again(changelist, page.request)
        self._rows = changelist.queryset if is_plain and PAGE_VAR not in reads else None
        return changelist.result_count, records

    def _read_view(self) -> list[JSON]:
        """The record of the first row that the caller may view, if one of the samples is that."""
        if self._viewer is None:
            return []
        url_of = self._viewer.handler.url  # type: ignore[attr-defined]

        def visit(row: Any, context: Context) -> JSON:
            return open_page(context, get(url_of(row.pk)), partial(self._read_page, row))

        for row in self._samples:
            try:
                if self._reader.may_stream:
                    return [self._reader.run(self._viewer, partial(visit, row))]
                if record := self._view({"id": plain(row.pk)}):
                    return [record]
            except Failed as error:
                if not error.is_refusal:
                    raise
        return []

    def _read_page(self, row: Any, page: Page) -> JSON:
        layout, admin_form = self._layout, form_on(page)
        record = _without_noise(record_on(page), layout)
        is_alike = self._rows is not None and _is_like_every_page(page, self._admin, self._rows)
        # The page masks its text by the secrets that its inlines hold, too.
        inlines = inlines_on(page)
        has_secrets = any(has_real_secrets(each.opts.model) for each in inlines.values())
        names = names_on(admin_form)
        _add_fields(layout, self._reads, admin_form.form, names, admin_form.readonly_fields, row,
                    self._admin)  # fmt: skip
        for key, each in list(layout.fields.items()):
            if each.is_in_view and key not in record:
                del layout.fields[key]
            elif each.is_in_view:
                may_repeat = has_secrets and each.type in ("", "text", "json") and not each.choices
                if may_repeat or not (is_alike and _gives(layout, [row], key, [record])):
                    each.is_streamed, each.stored = False, None
        for prefix, inline in inlines.items():
            if prefix in record and prefix not in layout.fields:
                below = _inline_layout(inline, page, record[prefix], is_alike and not has_secrets)
                layout.fields[prefix] = Field(prefix, is_in_view=True, rows=below)
        layout.is_complete = is_alike
        return record


def _layout_of(model: Any, reads: dict[str, Read]) -> Layout:
    key = model._meta.pk
    own = replace(Field.of("id", key), has_id=False, related=None, is_streamed=True)
    own.stored = as_stored(model, key)
    reads["id"] = lambda rows: [plain(row.pk) for row in rows]
    return Layout(model, {"id": own}, partial(_show, reads), field_for=partial(_field_for, model))


def _show(reads: dict[str, Read], rows: list[Any], keys: Collection[str]) -> list[JSON]:
    columns = [reads[key](rows) for key in keys]
    return [dict(zip(keys, values, strict=True)) for values in zip(*columns, strict=True)]


def _without_noise(record: JSON, layout: Layout) -> JSON:
    """A page's address, and the label beside a code, are no data of the row's."""

    def is_label(key: str) -> bool:
        code = model_field(layout.model, key.removesuffix("_label"))
        return bool(getattr(code, "choices", None)) and not model_field(layout.model, key)

    return {key: value for key, value in record.items() if key != PAGE_URL and not is_label(key)}


# Fields.


def _field_for(model: Any, key: str, value: Any) -> Field:
    """For a key that only some other row's page has."""
    for relation in model._meta.related_objects:
        if relation.one_to_many and relation.get_accessor_name() == key and isinstance(value, list):
            below = _below(relation.related_model, relation.field.name, model, {})
            return Field(key, is_in_view=True, rows=below)
    return replace(_described(model, key, key), is_in_view=True)


def _described(model: Any, key: str, name: Any) -> Field:
    column = model_field(model, name)
    if is_secret_path(model, name):
        return Field(key, "text")
    if isinstance(column, ManyToManyField):
        other, parent = column.related_model, model._meta.model_name
        item = key if other is model else str(other._meta.model_name)
        fields = {
            parent: _parent_field(parent, model),
            item: replace(Field.of(item, other._meta.pk), related=other, has_id=True),
        }
        return Field(key, rows=Layout(other, fields, is_complete=True, parent=parent, item=item))
    if isinstance(column, ForeignKey) and name != column.name:  # Such as "customer_id".
        return Field.of(key, column, has_value=False)
    return Field.of(key, column if getattr(column, "concrete", False) else None)


def _parent_field(name: str, model: Any) -> Field:
    return replace(Field.of(name, model._meta.pk), related=model, has_id=True, has_value=False)


def _below(model: Any, parent: str, above: Any, reads: dict[str, Read]) -> Layout:
    layout = _layout_of(model, reads)
    layout.parent, layout.fields[parent] = parent, _parent_field(parent, above)
    return layout


def _cell_field(key: str, name: Any, admin: Any, samples: list[Any]) -> Field:
    """For a list's column, or a read-only field."""
    model = admin.model
    each = replace(_described(model, key, name), is_streamed=True)
    if (column := model_field(model, name)) is not None:
        # Under its attname, the admin reads an attribute, which may be one of its own.
        is_own = name == column.name and not is_secret_path(model, name)
        each.stored = as_stored(model, column) if is_own else None
        return each
    for row in samples:  # A result has a decimal as text, so it cannot tell the two apart.
        with suppress(Exception):
            if (value := lookup_field(name, row, admin)[2]) is not None:
                kinds = {Decimal: "decimal", str: "text", bool: "boolean", int: "integer"}
                each.type = next((n for kind, n in kinds.items() if isinstance(value, kind)), "")
                break
    return each


def _cells(name: Any, admin: Any, rows: list[Any], *, is_on_page: bool = False) -> list[Any]:
    if getattr(column := model_field(admin.model, name), "is_relation", False):
        paths = followed_by_str(column.related_model) if column.related_model else ()
        with suppress(AttributeError, ValueError):  # It is not one that can be prefetched.
            prefetch_related_objects(rows, name, *(f"{name}__{path}" for path in paths))

    def read(row: Any) -> Any:
        try:
            return cell(name, row, admin)
        except (AttributeError, ValueError):
            if is_on_page:  # Which shows these as empty.
                return None
            raise

    return list(map(read, rows))


def _add_fields(
    layout: Layout,
    reads: dict[str, Read],
    form: Any,
    names: list[Any],
    readonly: Collection[Any],
    sample: Any,
    admin: Any,
) -> None:
    """Those of a form's that the layout lacks, and a way to read each without the form."""
    for position, name in enumerate(names, 1):
        key, field = key_for(name, position), form.fields.get(name)
        if key in layout.fields or (field is not None and field.widget.is_hidden):
            continue
        each = _cell_field(key, name, admin, [sample] if sample else [])
        layout.fields[key], each.is_in_view = each, True
        reads[key] = partial(_cells, name, admin, is_on_page=True)
        column = model_field(layout.model, name)
        if is_secret_input(form, name) and not is_secret_path(layout.model, name):
            each.is_streamed, each.stored, each.type = False, None, "text"
        elif field is None or name in readonly:
            continue
        elif not getattr(column, "concrete", False) or not is_stock(
            type(column), _base_of(column), "value_from_object"
        ):
            each.is_streamed, each.stored = False, None
        elif type(field) in (forms.ModelChoiceField, forms.ModelMultipleChoiceField):
            each.is_streamed = each.stored is not None or not isinstance(column, ForeignKey)
            reads[key] = partial(_choices, field, column)
        elif column.is_relation or not type(field).__module__.startswith("django.forms."):
            each.is_streamed, each.stored = False, None


def _base_of(column: Any) -> type:
    return next(each for each in type(column).__mro__ if each.__module__.startswith("django."))


def _choices(field: Any, column: Any, rows: list[Any]) -> list[Any]:
    """A page names only the related rows that this user may choose."""
    if column.many_to_many:
        prefetch_related_objects(rows, column.name)
        keys = [field.prepare_value(column.value_from_object(row)) for row in rows]
    else:
        keys = [[column.value_from_object(row)] for row in rows]
    wanted = {key for each in keys for key in each} - {None}
    choices = field.queryset.filter(**{f"{key_of(field).name}__in": wanted})
    names = {
        (key := field.prepare_value(row)): related(key, field.label_from_instance(row))
        for row in choices.prefetch_related(*followed_by_str(choices.model))
    }
    if column.many_to_many:
        return [[names[key] for key in each if key in names] for each in keys]
    return [
        None if key is None else names.get(key) or {"id": plain(key), "name": None}
        for [key] in keys
    ]


def _gives(layout: Layout, rows: list[Any], key: str, records: list[JSON]) -> bool:
    """Whether reading a key without the page gives what the page did."""
    if not layout.fields[key].is_streamed or layout.show is None:
        return False

    def unordered(value: Any) -> Any:
        return sorted(value, key=str) if layout.fields[key].rows and value else value

    found = [unordered(each[key]) for each in layout.show(rows, [key])]
    return found == [unordered(each.get(key)) for each in records]


def _inline_layout(inline: Any, page: Page, records: list[JSON], is_alike: bool) -> Layout:
    admin, formset, reads = inline.opts, inline.formset, dict[str, Read]()
    above, key = admin.parent_model, getattr(formset, "fk", None)
    layout = _below(admin.model, key.name if key else above._meta.model_name, above, reads)
    shown = [each.original for each in inline if each.original is not None]
    names = [name for name in flatten_fieldsets(inline.fieldsets) if name != layout.parent]
    readonly = inline.readonly_fields if inline.has_change_permission else names
    sample = shown[0] if shown else None
    is_alike = is_alike and key is not None and key.target_field.primary_key
    if not (is_alike and _is_like_every_inline(inline, page)):
        for each in inline:
            if each.original is not None:
                _add_fields(layout, reads, each.form, names, readonly, sample, admin)
                break
        return layout
    assert key is not None
    _add_fields(layout, reads, formset.empty_form, names, readonly, sample, admin)
    for name, each in layout.fields.items():
        if each.rows or (each.is_in_view and shown and not _gives(layout, shown, name, records)):
            each.is_streamed, each.stored = False, None
    parent = layout.fields[layout.parent]
    parent.is_streamed, parent.stored = True, as_stored(admin.model, key)
    reads[layout.parent] = lambda rows: [plain(key.value_from_object(row)) for row in rows]
    rows = admin.get_queryset(page.request)
    if can_stream(rows):
        layout.below, layout.is_complete = partial(_rows_below, rows, key), True
    return layout


def _rows_below(rows: Any, key: Any, parents: Any) -> Any:
    if parents.query.where or not key.db_constraint or parents.model._meta.parents:
        return rows.filter(**{f"{key.name}__in": parents.order_by().values("pk")})
    return rows.filter(**{f"{key.name}__isnull": False})


# Whether one row stands for all.


def _pages_its_queryset(changelist: Any, admin: Any) -> bool:
    return (
        can_stream(changelist.queryset)
        and _has_stock(admin, *_LIST_METHODS)
        and is_stock(type(changelist), ChangeList, "__init__", "get_results")
        and type(changelist.paginator) is Paginator
        and changelist.paginator.object_list is changelist.queryset
    )


def _ask_again(changelist: Any, request: Any) -> None:
    """All that has a say in a list's rows or columns, to see what it reads of the request."""
    admin = changelist.model_admin
    for name in _LIST_HOOKS:
        getattr(admin, name)(request)
    admin.admin_site.has_permission(request)
    # It has taken the page's number from the request already, so its copy takes that again.
    number = property(lambda self: int(request.GET.get(PAGE_VAR, 1)))
    watched = copy.copy(changelist)
    watched.__class__ = type("ChangeList", (type(changelist),), {"page_num": number})
    watched.get_queryset(request)  # With its filters and its search.


def _middleware_reads(key: str, url: str, query: Any, context: Context) -> bool:
    """Whether it looks at that key of the query. It is sent the URL, with no page behind it."""
    request = SiteRequest(context.request, get(url, urlencode(query, doseq=True)))
    request.sign_in(context.user, context.auth)
    reads = watch_query(request)
    SitePass(request, lambda site_pass: None).run()
    return key in reads


def _has_stock(admin: Any, *names: str) -> bool:
    # What hook_into() puts on an admin only calls the method, unless it has taken another's place.
    own = [vars(admin)[name] for name in names if name in vars(admin)]
    is_hooked = all(isinstance(each, partial) and each.args[1:] == (None,) for each in own)
    return is_hooked and is_stock(type(admin), ModelAdmin, *names)


def _is_bare(page: Page, admin: Any) -> bool:
    """Whether only Django's own wrappers are around the page's view. Others may go by its URL."""
    code = getattr(page.request.resolver_match.func, "__code__", None)
    is_routed_by_django = code is not None and code.co_filename == options.__file__
    return is_routed_by_django and is_stock(admin.admin_site.__class__, AdminSite, "admin_view")


def _is_like_every_page(page: Page, admin: Any, listed: Any) -> bool:
    # Either may refuse a page, or narrow it, by the id in its URL.
    if own_middleware() or not _is_bare(page, admin):
        return False
    view = inspect.unwrap(page.request.resolver_match.func)
    if view != inspect.unwrap(admin.change_view) or not _has_stock(admin, *_PAGE_METHODS):
        return False
    if not _is_plain_form(form_on(page).form):
        return False

    def ask(request: Any, row: Any) -> None:
        for name in _ROW_HOOKS:
            getattr(admin, name)(request, row)
        admin.admin_site.has_permission(request)
        fields = flatten_fieldsets(admin.get_fieldsets(request, row))
        admin.get_form(request, row, change=True, fields=fields)
        list(admin.get_formsets_with_inlines(request, row))
        admin.get_queryset(request)

    if _looks_at_row(page.request, ask):
        return False
    # A filter may list rows that no page shows.
    viewed = admin.get_queryset(page.request)
    if not can_stream(viewed):
        return False
    return not (viewed.query.where and listed.exclude(pk__in=viewed.values("pk")).exists())


def _is_like_every_inline(inline: Any, page: Page) -> bool:
    admin, formset = inline.opts, inline.formset

    def ask(request: Any, row: Any) -> None:
        for name in _ROW_HOOKS:
            getattr(admin, name)(request, row)
        admin.get_queryset(request)

    return (
        is_stock(type(formset), forms.BaseInlineFormSet, *_FORMSET_METHODS)
        and _is_plain_form(formset.empty_form)
        and not _looks_at_row(page.request, ask)
    )


def _is_plain_form(form: Any) -> bool:
    return is_stock(type(form), forms.BaseModelForm, "__init__")


def _looks_at_row(request: Any, ask: Callable[[Any, Any], None]) -> bool:
    """By its argument, or by the id in the request's URL."""
    looks: list[object] = []
    watched = copy.copy(request)
    vars(watched)["mcp_looks"] = looks
    watched.__class__ = _watching(request.__class__)
    try:
        ask(watched, UnknownRow(looks))
    except ToolError:
        raise
    except Exception:
        return True
    return bool(looks)


@cache
def _watching(kind: type) -> type:
    def getattribute(request: Any, name: str) -> Any:
        if name in _URL_ATTRIBUTES:
            request.mcp_looks.append(name)
        return object.__getattribute__(request, name)

    return type(kind.__name__, (kind,), {"__getattribute__": getattribute})
