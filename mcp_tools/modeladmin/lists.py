"""list_<model>: the change list, with its search, filters, ordering and pages."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, TypeVar
from urllib.parse import urlencode

from django.contrib.admin.views.main import (
    ERROR_FLAG,
    IGNORED_PARAMS,
    ORDER_VAR,
    PAGE_VAR,
    SEARCH_VAR,
    ChangeList,
)
from django.db.models import F, Q
from django.http import QueryDict

from mcp_tools.conf import get_settings
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.handlers import Bound
from mcp_tools.declarations.tools import Hint
from mcp_tools.exceptions import InvalidArguments, ToolError
from mcp_tools.modeladmin.base import AdminTool, result_of, tidied
from mcp_tools.modeladmin.filters import Filter, Query, described_filters, filters_on
from mcp_tools.modeladmin.pages import Page, adjusting, get, open_page
from mcp_tools.modeladmin.permissions import Permissions
from mcp_tools.modeladmin.records import cell, key_for, plain
from mcp_tools.modeladmin.tables import AdminSource
from mcp_tools.protocol import JSON
from mcp_tools.schemas.errors import Misfit, refuse
from mcp_tools.secrets.policy import is_secret_path

T = TypeVar("T")

MAX_REDIRECTS = 3

_OWN: JSON = {
    "search": {"type": "string"},
    "ordering": {"type": "string"},
    "page": {"type": "integer", "minimum": 1, "description": "The first page is 1."},
    "limit": {"type": "integer", "minimum": 1, "description": "Rows on a page."},
}
_RESERVED = {*_OWN, "only"}


class _NoSuchPage(InvalidArguments):
    """Or else a filter was wrong. The admin answers both in one way."""


@dataclass(frozen=True)
class _Redirect:
    """From a list to itself, as some admins do to apply their default filters."""

    query: str


class ListTool(AdminTool):
    verb, page = "list", "changelist"
    hints = Hint.READ_ONLY

    @property
    def summary(self) -> str:
        return f"List {self.opts.verbose_name_plural} as the admin does, a page at a time."

    @property
    def description(self) -> str:
        return self.with_legend(self.outline.ask("get_list_display", self.admin.list_display))

    @cached_property
    def table(self) -> AdminSource:
        return AdminSource(self)

    def describe_arguments(self) -> JSON:
        properties = {}
        if fields := self._public(self.outline.ask("get_search_fields", self.admin.search_fields)):
            names = ", ".join(str(name).lstrip("^=@") for name in fields)
            properties["search"] = {"type": "string", "description": f"Words to find in: {names}."}
        lister = object.__new__(ChangeList)  # Its constructor would run the list's queries.
        lister.model, lister.lookup_opts = self.admin.model, self.opts
        lister.model_admin, lister.sortable_by = self.admin, self.admin.sortable_by
        lister.list_display = self.outline.ask("get_list_display", self.admin.list_display)
        if names := ", ".join(self._sortable(lister)):
            note = f"Columns, with commas between and - before one to reverse it: {names}."
            properties["ordering"] = {"type": "string", "description": note}
        properties |= {"page": _OWN["page"], "limit": _OWN["limit"]}
        filters = _by_name(described_filters(self.outline))
        return {"type": "object", "properties": properties | _schemas(filters)}

    def is_allowed(self, permissions: Permissions) -> bool:
        return permissions.may_list(self.admin)

    def prepare(self, arguments: JSON, context: Context) -> Bound:
        query = self.query_for(arguments, context)
        return Bound(
            partial(self._list, arguments, query, _limit_in(arguments), context), arguments
        )

    def _list(self, arguments: JSON, query: Query, limit: int | None, context: Context) -> JSON:
        try:
            return self.open(query, context, partial(self._result, arguments), limit)
        except _NoSuchPage:
            first = {name: value for name, value in query.items() if name != PAGE_VAR}
            raise self.open(first, context, _past_the_end, limit) from None

    def rows_reached(self, context: Context, condition: Q, shows_names: bool) -> list[Any]:
        """Those of the caller's list that meet the condition. A row's own page shows its name."""

        def read(page: Page, changelist: Any) -> list[Any]:
            may_view = partial(self.admin.has_view_or_change_permission, page.request)
            rows = changelist.queryset.filter(condition)
            return [row for row in rows if not shows_names or may_view(row)]

        return self.open({}, context, read)

    def query_for(self, arguments: JSON, context: Context) -> Query:
        """Raises InvalidArguments. Only the user's own list can say what it takes."""
        if not arguments.keys() <= {"search", "page", "limit"}:
            return self.open({}, context, partial(self._translate, arguments))
        return _own_query(tidied(arguments, {"type": "object", "properties": _OWN}))

    def open(
        self,
        query: Query,
        context: Context,
        read: Callable[[Page, Any], T],
        limit: int | None = None,
        key: Any = None,
    ) -> T:
        """What `read` makes of the page and its ChangeList, if that applied all of the query.

        With a `key`, the list has only that row. With a `limit` of 0, none is fetched or counted.
        """

        def follow(page: Page) -> T | _Redirect:
            if page.redirect is None or page.redirect.path != page.request.path:
                return read(page, _changelist(page, query, limit))
            if ERROR_FLAG in QueryDict(page.redirect.query):
                if PAGE_VAR in query:
                    raise _NoSuchPage(["page: There is no such page."])
                names = ", ".join(key for key in query if key not in IGNORED_PARAMS) or "arguments"
                raise refuse([f"{names}: A filter has a value that the admin cannot use."])
            return _Redirect(page.redirect.query)

        adjusters: dict[str, Any] = {"get_search_fields": self._public}
        if limit:
            adjusters["get_changelist"] = partial(_with_page_size, limit)
        elif limit == 0:
            adjusters["get_changelist"] = _without_rows
        if key is not None:
            adjusters["get_queryset"] = lambda rows: rows.filter(pk=key)
        if _is_a_tree(self.admin):  # As for a search, it then lists every level and not the roots.
            adjusters["is_filtered"] = lambda value: True
        text = urlencode(query, doseq=True)
        for _ in range(MAX_REDIRECTS + 1):
            with adjusting(self.admin, **adjusters):
                outcome = open_page(context, get(self.url(), text), follow)
            if not isinstance(outcome, _Redirect):
                return outcome
            text = outcome.query
        raise ToolError("The admin's list keeps redirecting, so this needs a browser.")

    def _public(self, search_fields: Any) -> list[Any]:
        """Searching a secret would give it away, one character at a time."""
        model = self.admin.model
        return [name for name in search_fields or () if not is_secret_path(model, str(name))]

    def _translate(self, arguments: JSON, page: Page, changelist: Any) -> Query:
        filters = _by_name(filters_on(changelist))
        if isinstance(ordering := arguments.get("ordering"), list):
            arguments = {**arguments, "ordering": ",".join(map(str, ordering))}
        # The admin ignores a filter that leaves this user no choice.
        idle = self.input_schema["properties"].keys() - filters.keys() - _OWN.keys()
        if unusable := [name for name in idle if arguments.get(name) not in (None, "")]:
            raise refuse([f"{name}: Your list does not offer this filter." for name in unusable])
        arguments = {name: value for name, value in arguments.items() if name not in idle}
        has = {"search": changelist.search_fields, "ordering": self._sortable(changelist)}
        lacking = {name for name in has if not has[name]}  # No error may offer these.
        if sent := [name for name in sorted(lacking) if arguments.get(name) not in (None, "")]:
            raise refuse([f"{name}: This list has no {name}." for name in sent])
        arguments = {name: value for name, value in arguments.items() if name not in lacking}
        own = {name: schema for name, schema in _OWN.items() if name not in lacking}
        arguments = tidied(arguments, {"type": "object", "properties": own | _schemas(filters)})
        query, problems = _own_query(arguments), []
        for name, value in arguments.items():
            try:
                if name == "ordering" and value:
                    query[ORDER_VAR] = self._ordering(str(value), changelist)
                elif name in filters and value != "":
                    more = filters[name].query_for(value)
                    if more.keys() & query.keys():
                        raise Misfit("Send a period or its bounds, not both.")
                    query |= more
            except Misfit as misfit:
                problems.append(f"{name}: {misfit}")
        if problems:
            raise refuse(problems)
        return query

    def _ordering(self, text: str, changelist: Any) -> str:
        sortable, parts = self._sortable(changelist), []
        for part in map(str.strip, text.split(",")):
            if (name := part.removeprefix("-")) not in sortable:
                choices = ", ".join(sortable)
                raise Misfit(f"The admin cannot order by {name[:100]!r}. It orders by: {choices}.")
            sign = "-" if part.startswith("-") else ""
            parts.append(f"{sign}{sortable[name]}")
        return ".".join(parts)

    def _sortable(self, changelist: Any) -> dict[str, int]:
        """Each column's place in list_display."""
        allowed, found = changelist.sortable_by, {}
        for key, (place, name) in self.columns(changelist).items():
            try:
                order = (allowed is None or name in allowed) and changelist.get_ordering_field(name)
            except AttributeError:  # An annotation, which only the rows have.
                continue
            paths = [key, *_paths_in(order)]
            if order and not any(is_secret_path(self.admin.model, path) for path in paths):
                found[key] = place
        return found

    def columns(self, changelist: Any) -> dict[str, tuple[int, Any]]:
        """Each column's place in list_display and its entry there, by its key in a result."""
        places = enumerate(changelist.list_display)
        columns = [(place, name) for place, name in places if name != "action_checkbox"]
        return {
            key_for(name, position): (place, name)
            for position, (place, name) in enumerate(columns, 1)
        }

    def twin_of_str(self, columns: Collection[str]) -> str:
        """The column that a row's __str__ may only repeat."""
        used = getattr(getattr(self.model.__str__, "__code__", None), "co_names", ())
        twins = [key for key in (*used, "name", "title") if key in columns and key != "__str__"]
        return twins[0] if twins and "__str__" in columns else ""

    def _result(self, arguments: JSON, page: Page, changelist: Any) -> JSON:
        columns = {k: v for k, v in self.columns(changelist).items() if k not in ("id", "pk")}
        rows = [
            {"id": plain(row.pk)}
            | {key: cell(name, row, self.admin) for key, (_, name) in columns.items()}
            for row in changelist.result_list
        ]
        if (twin := self.twin_of_str(columns)) and all(r["__str__"] == r[twin] for r in rows):
            for row in rows:
                del row["__str__"]
        number = changelist.page_num
        has_next = changelist.multi_page and number < changelist.paginator.num_pages
        following = {**arguments, "page": number + 1} if has_next else None
        data = {"count": changelist.result_count, "next": following, "results": rows}
        is_by_level = hasattr(page.request, "_treebeard_parent_id")
        if is_by_level and not hasattr(self.admin, "is_filtered"):
            data["notice"] = "This lists only the roots of the tree, and not their children."
        return result_of(data, page.said())


def _is_a_tree(admin: Any) -> bool:
    return any(each.__module__ == "treebeard.admin" for each in type(admin).__mro__)


@lru_cache(256)
def _with_page_size(limit: int, kind: Any) -> Any:
    """A ChangeList that keeps this size, whatever its constructor is given."""
    size = property(lambda self: limit, lambda self, value: None)
    return type(kind.__name__, (kind,), {"list_per_page": size})


def _without_rows(kind: Any) -> Any:
    def get_results(self: Any, request: Any) -> None:
        rows = self.queryset
        self.queryset = self.root_queryset = rows.none()
        kind.get_results(self, request)
        self.queryset = rows

    return type(kind.__name__, (kind,), {"get_results": get_results})


def _past_the_end(page: Page, changelist: Any) -> InvalidArguments:
    rows, pages = changelist.result_count, changelist.paginator.num_pages
    there = "There is only one page" if pages == 1 else f"There are only {pages:,} pages"
    return refuse([f"page: {there}, with {rows:,} {'row' if rows == 1 else 'rows'} in all."])


def _limit_in(arguments: JSON) -> int | None:
    given = {"limit": arguments["limit"]} if "limit" in arguments else {}
    limit = tidied(given, {"type": "object", "properties": _OWN}).get("limit")
    if limit is None:
        return None
    most = get_settings().MAX_ROWS
    if isinstance(limit, bool) or limit not in range(1, most + 1):
        raise refuse([f"limit: Input should be a whole number, from 1 to {most:,}."])
    return int(limit)


def _has(sent: QueryDict, name: str, value: str | list[str]) -> bool:
    return sent.getlist(name) == value if isinstance(value, list) else sent.get(name) == value


def _paths_in(order: Any) -> list[str]:
    """Those of the fields that a column is ordered by, which may be an expression."""
    parts = order.flatten() if hasattr(order, "flatten") else [order]
    names = [getattr(part, "name", "") if isinstance(part, F) else part for part in parts]
    return [name for name in names if isinstance(name, str)]


def _by_name(filters: Iterable[Filter]) -> dict[str, Filter]:
    return {
        f"{each.name}_filter" if each.name in _RESERVED else each.name: each for each in filters
    }


def _schemas(filters: dict[str, Filter]) -> JSON:
    return {name: each.schema for name, each in filters.items()}


def _own_query(arguments: JSON) -> Query:
    search, page = arguments.get("search", ""), arguments.get("page", 1)
    if isinstance(search, dict | list | bool):
        raise refuse(["search: Input should be text."])
    if not isinstance(page, int | float) or page < 1:
        raise refuse(["page: Input should be a whole number, from 1."])
    query: Query = {}
    if search != "":
        query[SEARCH_VAR] = str(search)
    if page > 1:
        query[PAGE_VAR] = str(int(page))
    return query


def _changelist(page: Page, query: Query, limit: int | None) -> Any:
    """The page's ChangeList. Raises if it ignored any of the query, as its rows may not match."""
    if "cl" not in page.context and (row := page.context.get("original")) is not None:
        raise ToolError(f"This admin has no list, but one row. View it with the id {row.pk}.")
    if (changelist := page.context.get("cl")) is None or page.response.status_code != 200:
        raise page.refusal("The admin did not show a list, so this needs a browser.")
    if SEARCH_VAR in query and not changelist.search_fields:
        raise refuse(["search: This list has no search."])
    if SEARCH_VAR in query and not changelist.query:
        raise page.refusal("The admin did not take that search.")
    if PAGE_VAR in query and not changelist.multi_page:
        raise _past_the_end(page, changelist)
    if limit and changelist.list_per_page != limit:
        raise refuse(["limit: This admin chooses the size of its own pages."])
    applied = {SEARCH_VAR, ORDER_VAR, PAGE_VAR}
    applied |= {f"{changelist.date_hierarchy}__{bound}" for bound in ("gte", "lt")}
    for spec in changelist.filter_specs:
        if not getattr(getattr(spec, "form", None), "errors", None):
            applied.update(spec.expected_parameters())
    ignored = [
        name
        for name, value in query.items()
        if name not in applied or not _has(page.request.GET, name, value)
    ]
    if ignored:
        raise refuse([f"{name}: The admin would ignore this value here." for name in ignored])
    return changelist
