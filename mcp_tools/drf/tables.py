"""An API's list, or a registered model's, as a table.

Its first page is always fetched as its tool would. The rest is read from the view's queryset only
if only DRF and Django have a hand in the pages, and if that way gives the same first page.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from django.db.models import ForeignKey
from pydantic_core import from_json
from rest_framework import ISO_8601, generics, pagination, serializers
from rest_framework.renderers import JSONRenderer
from rest_framework.settings import api_settings

from mcp_tools.conf import get_settings
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.tools import Tool
from mcp_tools.drf.actions import Action
from mcp_tools.drf.dispatch import Payload, dispatch, exchanges
from mcp_tools.drf.introspection import is_drfs, models_of
from mcp_tools.drf.relations import LabelField
from mcp_tools.exceptions import ToolError
from mcp_tools.protocol import JSON
from mcp_tools.schemas.forms import text_of
from mcp_tools.site.middleware import own_middleware
from mcp_tools.sources.querydicts import Reads
from mcp_tools.sources.tables import (
    NAMES,
    Field,
    GoesByPage,
    Layout,
    Listing,
    Reader,
    as_stored,
    can_stream,
    model_field,
    refuse_paging,
)
from mcp_tools.stock import UnknownRow, is_stock

SAMPLES = 3

_TYPES: dict[type, str] = {
    serializers.BooleanField: "boolean",
    serializers.IntegerField: "integer",
    serializers.FloatField: "real",
    serializers.DecimalField: "decimal",
    serializers.DateTimeField: "datetime",
    serializers.DateField: "date",
    serializers.TimeField: "time",
    serializers.DurationField: "seconds",
    serializers.UUIDField: "uuid",
    serializers.JSONField: "json",
    serializers.CharField: "text",
}
_PAGINATORS = (
    pagination.PageNumberPagination,
    pagination.LimitOffsetPagination,
    pagination.CursorPagination,
)
_PAGINATOR_METHODS = (
    "paginate_queryset",
    "django_paginator_class",
    "get_page_number",
    "get_count",
    "get_offset",
    "get_next_link",
)
_PAGE_PARAMETERS = ("page_query_param", "offset_query_param", "cursor_query_param")
_SIZE_PARAMETERS = ("page_size_query_param", "limit_query_param")
_VIEW_METHODS = ("dispatch", "finalize_response", "paginate_queryset")


def table_for(action: Action) -> "ApiSource | None":
    """A list that has no queryset is no table."""
    view = action.viewset
    is_list = action.name == "list" if action.is_of_viewset else hasattr(view, "list")
    if action.method != "get" or not is_list or not issubclass(view, generics.GenericAPIView):
        return None
    has_own = view.get_queryset is not generics.GenericAPIView.get_queryset
    return ApiSource(action) if has_own or action.setting("queryset") is not None else None


@dataclass(frozen=True)
class ApiSource:
    action: Action

    @cached_property
    def model(self) -> Any:
        return next(iter(models_of(self.action)), None)

    def open(self, reader: Reader, tool: Tool, arguments: JSON) -> Listing:
        kind = self.action.routed_setting("pagination_class")
        refuse_paging(
            arguments, [getattr(kind, n, "") for n in _PAGE_PARAMETERS + _SIZE_PARAMETERS]
        )
        return _Opening(self, reader, tool, arguments).listing()


class _Opening:
    def __init__(self, source: ApiSource, reader: Reader, tool: Tool, arguments: JSON) -> None:
        self._action, self._reader = source.action, reader
        self._tool, self._arguments = tool, arguments
        with exchanges() as sent:
            self._first = reader.call(tool, arguments)
        self._records = _rows_in(self._first)
        self._payload = next((payload for by, payload, _ in sent if by is self._action), None)
        self._layout = Layout(source.model, {})
        self._key, self._lookup = "id", ""
        self._is_paged, self._can_stream = True, False
        self._turners: set[str] = set()  # The keys of the query that choose a page.
        self._view: Any = None  # While the list's request is under way.

    def listing(self) -> Listing:
        if self._payload is not None:
            reads = Reads()
            self._in_view(partial(self._inspect, reads), reads)
        self._check_readable()
        count = self._first.get("count") if isinstance(self._first, dict) else None
        samples = list(self._records or ())
        viewer = self._find_viewer(samples)
        return Listing(
            self._layout,
            self._pages,
            count if self._is_paged else len(self._records or ()),
            samples,
            key=self._key,
            view=viewer,
            view_keys=[self._lookup] if viewer else [],
            stream=self._stream if self._can_stream else None,
        )

    def _check_readable(self) -> None:
        can_page = self._records is not None and (_has_link(self._first) or not self._is_paged)
        if not (can_page or self._can_stream):
            raise ToolError(f"{self._tool.name} is no table: its pages cannot be followed.")

    def _pages(self) -> Iterator[list[JSON]]:
        page, seen = self._first, set()
        kind = self._action.routed_setting("pagination_class")
        taken = self._tool.handler.contract.input_schema.get("properties", {})
        sizes = [name for each in _SIZE_PARAMETERS if (name := getattr(kind, each, "")) in taken]
        if sizes and _next_of(page):  # The paginator holds it to its own maximum.
            with suppress(ToolError):
                size = {sizes[0]: min(500, get_settings().MAX_ROWS)}
                page = self._reader.call(self._tool, self._arguments | size)
        while rows := _rows_in(page):
            yield rows
            if not (arguments := _next_of(page)):
                return
            if not isinstance(arguments, dict) or str(arguments) in seen:
                raise ToolError(f"{self._tool.name} is no table: its pages cannot be followed.")
            seen.add(str(arguments))
            page = self._reader.call(self._tool, arguments)

    def _in_view(self, work: Callable[[Any], None], reads: Reads | None = None) -> None:
        """In place of the view's handler, so once the caller has been let in."""
        assert self._payload is not None
        done, failure = list[bool](), list[BaseException]()

        def instead(view: Any) -> None:
            self._view = view
            try:
                work(view)
            except BaseException as error:  # Or the site's handler would make a response of it.
                failure.append(error)
            done.append(True)

        payload: Payload = replace(self._payload, instead=instead, reads=reads)

        def send(context: Context) -> None:
            try:
                dispatch(self._action, context, payload)
            except Exception:
                if not done:  # Otherwise it is only what became of the response that was not made.
                    raise
            if failure:
                raise failure[0]

        self._reader.run(self._tool, send)
        if not done and self._can_stream:
            raise ToolError("The view answered without its handler, as from a cache. Retry.")

    def _stream(self, work: Callable[[Any], None]) -> None:
        reads = Reads()
        self._in_view(lambda view: work(view.filter_queryset(view.get_queryset())), reads)
        if not self._turners.isdisjoint(reads.keys):
            self._can_stream = False
            self._check_readable()
            raise GoesByPage

    def _inspect(self, reads: Reads, view: Any) -> None:
        self._is_paged = view.paginator is not None
        try:
            rows = view.filter_queryset(view.get_queryset())
            own = set(reads.keys)  # What the site's code looks for, and not the paginator.
            page = view.paginate_queryset(rows)
            reads.keys = own
            self._is_paged = page is not None
            page = list(rows if page is None else page)
            many = view.get_serializer(page, many=True)
            fields = {n: each for n, each in many.child.fields.items() if not each.write_only}
        except (AssertionError, AttributeError, TypeError):  # Its list() does without these.
            return
        layout, child = self._layout, many.child
        layout.model = getattr(rows, "model", layout.model)
        is_plain = is_stock(type(child), serializers.Serializer, "to_representation")
        is_plain &= is_stock(type(many), serializers.ListSerializer, "to_representation", "data")
        shown = {key for record in self._records or () for key in record}
        if self._records:
            fields = {name: each for name, each in fields.items() if name in shown or is_plain}
        layout.show = partial(self._show, is_plain)
        self._turners = {getattr(view.paginator, name, "") for name in _PAGE_PARAMETERS}
        asks_for_page = not self._turners.isdisjoint(reads.keys)  # It may refuse a later one.
        self._can_stream = (
            self._reader.may_stream
            and not own_middleware()  # It may refuse or rewrite any page.
            and can_stream(rows)
            and not asks_for_page
            and _makes_plain_pages(self._action, view)
            and not _looks_at_rows(view)
            and self._records == self._reader.masked(self._show(False, page, ()))
        )
        if self._records and not self._can_stream:
            fields = {name: each for name, each in fields.items() if name in shown}
        is_fixed = is_plain and self._can_stream
        keys = [n for n, each in fields.items() if each.source in _key_names(layout.model)]
        self._key = keys[0] if keys else "id"
        layout.fields = _fields_of(fields, layout.model, has_key=bool(keys))
        layout.is_complete = is_fixed and all(
            (each.type or each.rows) and not each.is_nested for each in layout.fields.values()
        )
        for name, each in layout.fields.items():
            # Whether a name is shown is decided afterwards, by the caller's other tools.
            relation = getattr(fields[name], "child_relation", fields[name])
            each.is_streamed = not isinstance(relation, LabelField)
            if not (each.type or each.choices):
                each.choices = _codes_in(self._records or [], name, layout.model, fields[name])
            each.stored = _stored(fields[name], each, layout.model) if is_fixed else None
        lookup = self._action.lookup[0]
        sources = _key_names(layout.model) if lookup == "pk" else [lookup]
        self._lookup = next((n for n, each in fields.items() if each.source in sources), "")

    def _show(self, is_plain: bool, rows: list[Any], keys: Collection[str]) -> list[JSON]:
        many = self._view.get_serializer(rows, many=True)
        for name in list(many.child.fields) if is_plain else ():
            if name not in keys:
                del many.child.fields[name]
        records: list[JSON] = from_json(self._view.request.accepted_renderer.render(many.data))
        return records

    def _find_viewer(self, samples: list[JSON]) -> Callable[[JSON], JSON | None] | None:
        """For the keys that a row's own view has beyond the list's, if it has any."""
        action = self._action

        def is_its_view(handler: Any) -> bool:
            other = getattr(handler, "action", None)
            return (
                isinstance(other, Action)
                and (other.viewset, other.basename) == (action.viewset, action.basename)
                and (other.name, other.method) == ("retrieve", "get")
                and set(other.variables) == {*action.variables, other.lookup[1]}
            )

        if not (self._lookup and samples) or (tool := self._reader.find(is_its_view)) is None:
            return None
        required = tool.handler.contract.input_schema.get("required", ())
        given = {name: self._arguments[name] for name in required if name in self._arguments}
        if len(left := [name for name in required if name not in given]) != 1:
            return None

        def view(listed: JSON) -> JSON | None:
            return self._reader.view(tool, {**given, left[0]: listed.get(self._lookup)})

        for listed in samples[:SAMPLES]:
            with exchanges() as sent:
                record = view(listed)
            if record is not None:
                break
        if record is None or not (extra := record.keys() - listed.keys()):
            return view if record is None else None
        serializer = (
            getattr(getattr(sent[-1][2], "data", None), "serializer", None) if sent else None
        )
        fields = {n: each for n, each in getattr(serializer, "fields", {}).items() if n in extra}
        layout = self._layout
        known = _fields_of(fields, layout.model, has_key=self._key in layout.fields)
        for key in (key for key in record if key in extra and key not in layout.fields):
            layout.fields[key] = replace(known.get(key) or Field(key), is_in_view=True)
        layout.is_complete = False
        samples.append(record)
        return view


# A page's shape.


def _rows_in(page: Any) -> list[JSON] | None:
    if isinstance(page, dict):
        found = [each for each in map(_rows_in, page.values()) if each is not None]
        rows = _rows_in(page["results"]) if "results" in page else None
        return found[0] if rows is None and len(found) == 1 else rows
    is_rows = isinstance(page, list) and all(isinstance(each, dict) for each in page)
    return page if is_rows else None


def _links_in(page: Any) -> Iterator[Any]:
    for key, value in page.items() if isinstance(page, dict) else ():
        if key.startswith("next"):
            yield value
        else:
            yield from _links_in(value)


def _has_link(page: Any) -> bool:
    return bool(list(_links_in(page)))


def _next_of(page: Any) -> Any:
    """The arguments for the next page, or else anything that says that there is one."""
    links = list(filter(None, _links_in(page)))
    return next((each for each in links if isinstance(each, dict)), links and links[0])


# Whether the site's code has a say.


def _makes_plain_pages(action: Action, view: Any) -> bool:
    kind, paginator = action.viewset, view.paginator
    if not (is_drfs(kind.list) and is_stock(kind, generics.GenericAPIView, *_VIEW_METHODS)):
        return False
    if action.is_routed and action.route.is_decorated:  # As middleware may, it may rewrite a page.
        return False
    if not action.is_of_viewset and kind.get.__code__.co_filename != generics.__file__:
        return False
    if not is_stock(type(view.request.accepted_renderer), JSONRenderer, "render"):
        return False
    if paginator is None:
        return True
    if not any(is_stock(type(paginator), base, *_PAGINATOR_METHODS) for base in _PAGINATORS):
        return False
    # Many a site wraps the rows in its own way, which is harmless if it leaves them alone.
    looks: list[object] = []
    rows = [UnknownRow(looks)]
    with suppress(Exception):
        data = view.get_paginated_response(rows).data
        return not looks and _holds(data, rows)
    return False


def _holds(data: Any, rows: list[Any]) -> bool:
    inner = data.values() if isinstance(data, dict) else ()
    return data is rows or any(_holds(each, rows) for each in inner)


def _looks_at_rows(view: Any) -> bool:
    """Whether the rows have a say in which fields their serializer has."""
    looks: list[object] = []
    try:
        _ = view.get_serializer(UnknownRow(looks), many=True).child.fields
    except Exception:
        return True
    return bool(looks)


def _stored(field: Any, each: Field, model: Any) -> Any:
    """The model's field, if the serializer's only copies it."""
    column = model_field(model, field.source)
    if column is None or type(field).__module__ not in _STOCK_MODULES:
        return None
    if isinstance(column, ForeignKey):
        is_key = type(field) is serializers.PrimaryKeyRelatedField and field.pk_field is None
        return as_stored(model, column) if is_key and field.source == column.name else None
    if isinstance(field, serializers.DateTimeField | serializers.DateField | serializers.TimeField):
        default = getattr(api_settings, f"{each.type.upper()}_FORMAT")
        if getattr(field, "format", default) != ISO_8601:
            return None
    if isinstance(field, serializers.DecimalField) and (
        field.localize or field.decimal_places != getattr(column, "decimal_places", None)
    ):
        return None
    copies = type(field) in (serializers.ChoiceField, serializers.ReadOnlyField)
    is_same = _type_of(field) == Field.of("", column).type and each.type != "seconds"
    is_same &= getattr(field, "uuid_format", "hex_verbose") == "hex_verbose"
    is_own = vars(field).keys().isdisjoint({"to_representation", "get_attribute"})
    return as_stored(model, column) if is_own and (copies or is_same) else None


_STOCK_MODULES = ("rest_framework.fields", "rest_framework.relations")


# Fields.


def _key_names(model: Any) -> list[str]:
    key = model._meta.pk if model else None
    return ["pk", key.name, key.attname] if key else []


def _type_of(field: Any) -> str:
    return next((name for kind, name in _TYPES.items() if isinstance(field, kind)), "")


def _fields_of(fields: dict[str, Any], model: Any, *, has_key: bool) -> dict[str, Field]:
    found = {name: _field(name, each, model, has_key) for name, each in fields.items()}
    for name, each in fields.items():
        if isinstance(each, LabelField) and each.source in found:  # "customer_name"
            found[name].name, found[name].type = each.source, "text"
    return found


def _field(name: str, field: Any, model: Any, has_key: bool) -> Field:
    column = model_field(model, field.source) if model else None
    for relation in model._meta.related_objects if model else ():
        column = relation if relation.get_accessor_name() == field.source else column
    if (item := _item_of(field)) is not None:
        is_table = has_key and not isinstance(item, LabelField)
        return (
            Field(name, rows=_below(name, item, model, column)) if is_table else Field(name, "json")
        )
    other = getattr(column, "related_model", None)
    if isinstance(field, serializers.PrimaryKeyRelatedField) or (
        isinstance(column, ForeignKey) and field.source == column.attname
    ):
        key = column if isinstance(column, ForeignKey) else other and other._meta.pk
        return replace(Field.of(name, key), related=other, has_id=True, has_value=False)
    if isinstance(field, serializers.Serializer):
        has_id = "id" in field.fields and not field.fields["id"].write_only
        kind = _type_of(field.fields["id"]) if has_id else ""
        has_name = is_stock(type(field), serializers.Serializer, "to_representation") and any(
            part in NAMES and not each.write_only for part, each in field.fields.items()
        )
        return Field(name, kind, related=other, has_id=has_id, is_nested=True, has_name=has_name)
    if isinstance(field, serializers.ChoiceField):
        kind = "" if other else Field.of(name, column).type
        kind = "json" if isinstance(field, serializers.MultipleChoiceField) else kind
        return Field(name, kind, {code: text_of(label) for code, label in field.choices.items()})
    if type(field) is serializers.ReadOnlyField and not other:
        return Field.of(name, column)
    is_text = isinstance(field, serializers.StringRelatedField | serializers.FileField)
    return Field(name, "text" if is_text else _type_of(field))


def _codes_in(records: list[JSON], key: str, model: Any, field: Any) -> dict[Any, str]:
    """The model's choices, if a field of the site's own is seen to show their codes."""
    choices = Field.of(key, model_field(model, field.source) if model else None).choices
    values = [each[key] for each in records if each.get(key)]
    codes = [each.get("value") if isinstance(each, dict) else each for each in values]
    return choices if codes and all(each in list(choices) for each in codes) else {}


def _item_of(field: Any) -> Any:
    if isinstance(field, serializers.ListSerializer):
        return field.child
    return field.child_relation if isinstance(field, serializers.ManyRelatedField) else None


def _below(name: str, item: Any, model: Any, column: Any) -> Layout:
    other = getattr(column, "related_model", None)
    is_reverse_key = getattr(column, "one_to_many", False) and hasattr(column, "field")
    parent = column.field.name if is_reverse_key else model._meta.model_name
    if isinstance(item, serializers.Serializer):
        shown = {key: each for key, each in item.fields.items() if not each.write_only}
        layout = Layout(other, _fields_of(shown, other, has_key=False), parent=parent)
    else:
        key = other._meta.model_name if other and other is not model else name
        each = Field(key, "text" if isinstance(item, serializers.StringRelatedField) else "")
        if isinstance(item, serializers.PrimaryKeyRelatedField):
            each = replace(Field.of(key, other and other._meta.pk), has_id=True, has_value=False)
        each.related = other
        layout = Layout(other, {key: each}, is_complete=bool(each.type), parent=parent, item=key)
    own = Field.of(parent, model._meta.pk)
    layout.fields[parent] = replace(own, related=model, has_id=True, has_value=False)
    return layout
