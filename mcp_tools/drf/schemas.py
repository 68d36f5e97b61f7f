"""What an action takes and gives: its URL variables, query parameters, body and response."""

import inspect
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from django import forms
from django.db.models import QuerySet
from django.urls import converters
from django.utils.choices import CallableChoiceIterator, flatten_choices
from drf_spectacular.contrib.django_filters import DjangoFilterExtension
from drf_spectacular.extensions import OpenApiFilterExtension
from drf_spectacular.utils import OpenApiRequest, OpenApiResponse
from rest_framework import filters, generics, pagination, renderers, views
from rest_framework.parsers import FileUploadParser, JSONParser, MultiPartParser
from rest_framework.settings import api_settings

from mcp_tools.database.watcher import without_queries
from mcp_tools.drf.actions import STANDARD_ACTIONS, WRITES, Action
from mcp_tools.drf.introspection import VIEWS_OWN, Usage, is_drfs, list_read_by, model_of, usage_of
from mcp_tools.drf.openapi import UNDECLARED, codes_in, id_or_name, slug_or_name
from mcp_tools.openapi.query_params import Parameter
from mcp_tools.openapi.schemas import without_null
from mcp_tools.protocol import JSON
from mcp_tools.schemas.json_schema import DURATION, LABELS, RELATED, SLUG
from mcp_tools.schemas.values import FILE_SCHEMA
from mcp_tools.secrets.policy import is_secret_path
from mcp_tools.stock import is_stock, module_of


class Parameters:
    """Raises ValueError, with the fix, if they cannot be described."""

    def __init__(self, action: Action, inspector: Any, model: Any, usage: Usage) -> None:
        self._action, self._inspector, self._usage = action, inspector, usage
        self._view = view = inspector.view
        # Names that are read, but are not the caller's to set.
        self.reserved: set[Any] = {
            api_settings.URL_FORMAT_OVERRIDE,
            getattr(view.versioning_class, "version_param", None),
        }
        self.renamed_paging: dict[str, str] = {}
        if model:
            # Or spectacular calls get_queryset(), and drops the filters if that needs a user.
            view.queryset = QuerySet(model).none()
        filters = self._filters(model)
        paging = self._paging({each["name"] for each in filters})
        variables = [self._typed(each) for each in inspector.describe_variables(action.variables)]
        overrides = [*inspector.get_override_parameters(), *action.parameters]
        self.reserved |= {each.name for each in overrides if getattr(each, "exclude", None) is True}
        found = inspector.describe_parameters(
            variables, filters, paging, overrides, is_list=action.name == "list"
        )
        # A parameter that @extend_schema describes anew is still read by the same code.
        traits = {each["name"]: each[TRAITS] for each in (*paging, *filters)}
        declared = [
            self._parameter(each, traits)
            for each in found
            if each["in"] == "query" or (each["in"] == "path" and each["name"] in action.variables)
        ]
        names = {each.name for each in declared if not each.in_url}
        guessed = [
            Parameter(name, False, listed({"type": "string"}, many), origin="guess")
            for name, many in usage.keys["query"].items()
            if name not in names
        ]
        self.all = [*declared, *guessed]

    def _filters(self, model: Any) -> list[JSON]:
        view, calls = self._view, self._usage.calls
        if "filter_queryset" not in calls or "get_object" in calls:
            return []
        classes = getattr(view, "filter_backends", ())
        filterset = any(getattr(view, f"filterset_{kind}", None) for kind in ("class", "fields"))
        if classes and filterset and model is None:
            raise ValueError(
                "its filters cannot be described without the model. Add "
                "'queryset = Model.objects.none()' to the viewset."
            )
        found = []
        for backend in (kind() for kind in classes):
            if is_idle_search(backend, view):
                self.reserved.add(backend.search_param)
            else:
                found += filter_parameters(backend, self._inspector, model)
        return found

    def _paging(self, taken: set[str]) -> list[JSON]:
        if not {"paginate_queryset", "paginator"} & self._usage.calls:
            return []
        if not (paginator := self._inspector.make_paginator()):
            return []
        self.renamed_paging = rename_paging(paginator, taken)
        return paging_parameters(paginator, self._inspector)

    def _typed(self, variable: JSON) -> JSON:
        """Spectacular goes by the model's field of that name, which the URL need not mean."""
        name = variable["name"]
        converter = getattr(self._action.route.variables[name], "__self__", None)
        is_key = name in ("id", "pk", self._action.lookup[1]) or name.endswith(("_id", "_pk"))
        if not self._action.is_of_viewset and "get_object" not in self._usage.calls:
            # Its queryset may be of the rows that it makes, and the key that of their parent.
            is_key, variable = False, {**variable, "schema": {}}
        if isinstance(converter, converters.IntConverter):
            schema = {"type": "integer"}
        elif isinstance(converter, converters.UUIDConverter):
            schema = {"type": "string", "format": "uuid"}
        elif is_key and (converter is None or type(converter) is converters.StringConverter):
            return variable
        else:
            schema = {"type": "string"}
        if schema["type"] == variable["schema"].get("type"):
            return {**variable, "schema": variable["schema"] | schema}
        return {**variable, "schema": schema, "description": None}

    def _parameter(self, declared: JSON, traits: dict[str, JSON]) -> Parameter:
        name, schema = declared["name"], declared.get("schema", {})
        schema = {**without_null(schema), "description": declared.get("description")}
        parameter = Parameter(
            name,
            declared["in"] == "path",
            self._inspector.json_schema(schema),
            declared.get("required", False),
            declared.get("style"),
            declared.get("explode"),
        )
        if parameter.in_url:
            return replace(parameter, required=name not in self._action.route.optional)
        if self._usage.keys["query"].get(name) and parameter.schema.get("type") != "array":
            items = {key: each for key, each in parameter.schema.items() if key != "description"}
            notes = {key: each for key, each in parameter.schema.items() if key == "description"}
            parameter = replace(parameter, schema=listed(items, many=True) | notes)
        return replace(parameter, **traits.get(name, {}))


def listed(schema: JSON, many: bool) -> JSON:
    return {"type": "array", "items": schema} if many else dict(schema)


logger = logging.getLogger("mcp_tools")

TRAITS = "x-traits"  # On an OpenAPI parameter: further fields for its Parameter.

# These refuse what they cannot read, and may take more than their published type does.
_STRICT_FIELDS = (
    forms.ChoiceField,
    forms.DateField,
    forms.DateTimeField,
    forms.MultiValueField,
    forms.UUIDField,
)


def filter_parameters(backend: Any, inspector: Any, model: Any) -> list[JSON]:
    view = inspector.view
    filterset = _filterset_of(backend, view, model)
    try:
        found = _described(backend, inspector)
    except Exception as error:  # Such as for want of a tenant, which a real call will have.
        found = list(_from_filterset(filterset, backend, inspector, model))
        if not found:
            _warn(backend, view, error)
    traits = {"origin": "filter", "is_validated": getattr(backend, "validates_values", False)}
    known = getattr(filterset, "base_filters", {})
    parameters = []
    for each in found:
        each = {**each, TRAITS: traits}
        # A range is one filter with a parameter for each end, such as price_min.
        if rule := known.get(each["name"]) or known.get(each["name"].rpartition("_")[0]):
            each = _as_filtered(_as_list(each, rule, filterset), rule, backend, model)
        if not (model and is_secret_path(model, getattr(rule, "field_name", each["name"]))):
            parameters.append(each)
    return parameters


def paging_parameters(paginator: Any, inspector: Any) -> list[JSON]:
    try:
        found = _described(paginator, inspector)
    except Exception as error:
        _warn(paginator, inspector.view, error)
        return []
    parameters = []
    for each in found:
        is_page = isinstance(paginator, pagination.PageNumberPagination) and (
            each["name"] == paginator.page_query_param  # Which also takes "last".
        )
        each = {**each, TRAITS: {"origin": "paging", "is_validated": is_page}}
        if not is_page and each.get("schema", {}).get("type") == "integer":
            each["schema"] = {"minimum": 0, **each["schema"]}
        parameters.append(each)
    return parameters


def rename_paging(paginator: Any, taken: set[str]) -> dict[str, str]:
    """Move the paginator off the names that filters have. Returns the attributes that changed."""
    attributes = [name for name in dir(paginator) if name.endswith("_query_param")]
    renamed = {
        attribute: f"paging_{name}"
        for attribute in attributes
        if (name := getattr(paginator, attribute)) in taken
    }
    vars(paginator).update(renamed)
    return renamed


def is_idle_search(backend: Any, view: Any) -> bool:
    """A default SearchFilter offers its parameter even where it has no fields to search."""
    is_plain = is_stock(type(backend), filters.SearchFilter, "filter_queryset", "get_search_fields")
    return is_plain and not getattr(view, "search_fields", None)


def _described(helper: Any, inspector: Any) -> list[JSON]:
    extension: Any = OpenApiFilterExtension.get_match(helper)
    if extension:
        return list(extension.get_schema_operation_parameters(inspector))
    return list(helper.get_schema_operation_parameters(inspector.view))


def _filterset_of(backend: Any, view: Any, model: Any) -> Any:
    """Each class is asked in turn, as an override may need a real request."""
    for base in type(backend).__mro__:
        if model and "get_filterset_class" in vars(base):
            with suppress(Exception):
                return vars(base)["get_filterset_class"](backend, view, QuerySet(model).none())
    return None


def _from_filterset(filterset: Any, backend: Any, inspector: Any, model: Any) -> Iterator[JSON]:
    """What spectacular would say, without its use of the model's manager."""
    extension: Any = DjangoFilterExtension(backend)  # type: ignore[no-untyped-call]
    for name, each in getattr(filterset, "base_filters", {}).items():
        with suppress(Exception):
            yield from extension.resolve_filter_field(inspector, model, filterset, name, each)


def _as_filtered(parameter: JSON, rule: Any, backend: Any, model: Any) -> JSON:
    is_strict = getattr(backend, "raise_exception", False)
    is_validated = is_strict and issubclass(rule.field_class, _STRICT_FIELDS)
    traits = {"origin": "filter", "is_validated": is_validated, "skips_blank": True}
    widget, schema = rule.extra.get("widget", rule.field_class.widget), parameter["schema"]
    if issubclass(rule.field_class, forms.DurationField):
        schema = {**schema, DURATION: True} if schema.get("type") == "string" else schema
    if getattr(widget, "allow_multiple_selected", False) and schema.get("type") != "array":
        schema = {"type": "array", "items": schema}
    if names := _names_for(rule, model):
        item = schema.get("items", schema)
        item = names if "type" in names else item | names
        # One value may be sent in place of a list.
        private = {key: names[key] for key in names.keys() & {LABELS, RELATED, SLUG}}
        schema = {**schema, "items": item, **private} if "items" in schema else item
    return {**parameter, "schema": schema, TRAITS: traits}


def _names_for(rule: Any, model: Any) -> JSON:
    """The keywords by which a filter also takes a choice's label, or a row's name."""
    rows, choices = rule.extra.get("queryset"), rule.extra.get("choices")
    if isinstance(rows, QuerySet) and not rule.method:
        key = rule.extra.get("to_field_name")
        is_by_id = key in (None, "pk", rows.model._meta.pk.name)
        return id_or_name(rows.model) if is_by_id else slug_or_name(rows.model, key)
    if choices is None and model and not rule.method and rule.lookup_expr in ("exact", "in"):
        from django_filters.utils import get_model_field  # Only such a rule needs the package.

        choices = getattr(get_model_field(model, rule.field_name), "choices", None)
    if isinstance(choices, CallableChoiceIterator):
        choices = without_queries(partial(list, choices))
    if isinstance(choices, list | tuple) and not hasattr(rule, "param_map"):  # That is an ordering.
        pairs: Any = flatten_choices(choices)
        return {LABELS: [[value, str(label)] for value, label in pairs]}
    return {}


def _as_list(parameter: JSON, rule: Any, filterset: Any) -> JSON:
    """A filter that splits its own text declares nothing of that, and often skips a wrong item."""
    method = getattr(filterset, rule.method, None) if isinstance(rule.method, str) else rule.method
    function = method or type(rule).filter
    is_library = module_of(function).startswith("django_filters.")
    if is_library or "style" in parameter or not (found := list_read_by(function)):
        return parameter
    delimiter, are_integers = found
    item = {"type": "integer" if are_integers else "string"}
    style = "form" if delimiter == "," else "pipeDelimited"
    return {**parameter, "schema": listed(item, many=True), "style": style, "explode": False}


def _warn(helper: Any, view: Any, error: Exception) -> None:
    logger.warning(
        "The parameters of %s are not published for %s, as describing them raised %r. Declare "
        "them with the action's 'parameters' option.",
        type(helper).__name__,
        type(view).__name__,
        error,
    )


_FORM_TYPES = ("string", "number", "boolean", "array")


class Description:
    """Raises ValueError, with the fix, for an action that cannot be described."""

    def __init__(self, action: Action, view: Any, inspector: Any) -> None:
        self.action, self.view, self.inspector = action, view, inspector
        self.is_stock = action.name in STANDARD_ACTIONS and is_drfs(getattr(view, action.name))
        helpers = [*getattr(view, "filter_backends", ()), *view.permission_classes]
        self._usage = usage_of(action.viewset, action.name, helpers)

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters(self.action, self.inspector, model_of(self.view), self._usage)

    @property
    def has_open_query(self) -> bool:
        """Whether the action may read query parameters other than those described."""
        return self.action.method == "get" and "query" in self._usage.opaque

    @property
    def needs_form(self) -> bool:
        """DRF leaves request.POST empty for JSON."""
        return self._usage.attributes & {"POST", "data", "body"} == {"POST"}

    @cached_property
    def body(self) -> JSON | None:
        """None if the action reads no body. An open object if it may read more than is known."""
        if self.action.method == "get":
            return None
        declared = self.inspector.declared_by("get_request_serializer")
        if isinstance(declared, dict) and declared and all("/" in key for key in declared):
            declared = declared.get("application/json", next(iter(declared.values())))
        if isinstance(declared, OpenApiRequest):
            declared = declared.request
        if self.action.serializer or declared is UNDECLARED:
            schema = self._body_in_code()
        else:
            schema = None if declared is None else self.inspector.describe(declared, "request")
        if schema and self.action.method == "patch":
            schema.pop("required", None)
            for field in schema.get("properties", {}).values():
                field.pop("default", None)  # What is left out stays as it is.
        return schema

    @property
    def legend(self) -> str:
        """A caller who may only read sees no write's schema, and few see an output schema."""
        if self.action.name in ("list", "retrieve"):
            with suppress(ValueError, AttributeError):
                if codes := ", ".join(codes_in(self.serializer(), self.inspector.has_live_choices)):
                    return f"Codes: {codes}."
        return ""

    def serializer(self, **options: Any) -> Any:
        view = self.view
        try:
            if hasattr(view, "get_serializer"):
                serializer = view.get_serializer(**options)
            else:
                serializer = (self.action.serializer or view.serializer_class)(**options)
            _ = getattr(serializer, "fields", None)
        except Exception as error:
            raise ValueError(
                f"its serializer cannot be built without a real request ({error!r}). Set "
                "serializer_class, check the view's swagger_fake_view before using the request, or "
                f"pass actions={{{self.action.name!r}: {{'serializer': ...}}}}."
            ) from error
        return serializer

    def _body_in_code(self) -> JSON | None:
        """The viewset's serializer is not every action's, so this goes by what the code uses."""
        action, usage = self.action, self._usage
        validators, is_open = usage.validators, "body" in usage.opaque
        has_own = hasattr(self.view, "get_serializer") or hasattr(self.view, "serializer_class")
        if action.serializer or "serializer_class" in action.own_initkwargs:
            validators, is_open = {(VIEWS_OWN, (VIEWS_OWN, True) in validators)}, False
        elif has_own and is_open and not validators and action.name in WRITES:
            validators = {(VIEWS_OWN, False)}
        lists = [kind for kind, many in validators if many and kind is not VIEWS_OWN]
        if len(lists) == 1 and validators - {(VIEWS_OWN, False)} == {(lists[0], True)}:
            return self._rows(lists[0], has_own_fields=len(validators) > 1, is_open=is_open)
        schema: JSON = {"type": "object", "properties": {}}
        if len(validators) == 1:
            schema = self._validated_by(*next(iter(validators))) or schema
        if schema.get("type") != "object":
            return schema
        for part, kind in (("files", FILE_SCHEMA), ("body", self._untyped())):
            for name, many in usage.keys[part].items():
                schema["properties"].setdefault(name, listed(kind, many))
        if is_open or len(validators) > 1:
            schema["additionalProperties"] = True
            schema.pop("required", None)  # The code may well fill those in itself.
        return schema if schema["properties"] or "additionalProperties" in schema else None

    def _untyped(self) -> JSON:
        """For a key that is read by hand. A view that takes only forms or files may want a file."""
        parsers = self.view.get_parsers()
        if any(isinstance(each, JSONParser) for each in parsers):
            return {}
        if not any(isinstance(each, MultiPartParser | FileUploadParser) for each in parsers):
            return {}
        return {"anyOf": [FILE_SCHEMA, *({"type": name} for name in _FORM_TYPES)]}

    def _rows(self, kind: Any, has_own_fields: bool, is_open: bool) -> JSON | None:
        """The body of a bulk change, which may validate the ids, and then each row."""
        schema = self._validated_by(kind, many=True)
        row = (schema or {}).get("items", {})
        own = self._validated_by(VIEWS_OWN, many=False) if has_own_fields else None
        if own and "$defs" not in own and "properties" in row:
            for name, field in own.get("properties", {}).items():
                row["properties"].setdefault(name, {k: field[k] for k in field if k != "default"})
        if is_open or has_own_fields:
            row["additionalProperties"] = True
        return schema

    def _validated_by(self, kind: Any, many: bool) -> JSON | None:
        options = {"many": True} if many else {}
        context = {"request": self.view.request, "view": self.view}
        made = self.serializer(**options) if kind is VIEWS_OWN else kind(context=context, **options)
        schema: JSON | None = self.inspector.describe(made, "request")
        return schema


def output_schema(described: Description) -> JSON | None:
    action, view = described.action, described.view
    is_plain_json = type(view.request.accepted_renderer) is renderers.JSONRenderer
    if not is_plain_json or not is_stock(action.viewset, views.APIView, "finalize_response"):
        return None
    serializer = described.inspector.declared_by("get_response_serializers")
    if isinstance(serializer, dict):
        successes = [each for code, each in serializer.items() if _is_success(code)]
        serializer = successes[0] if len(successes) == 1 else None
    if isinstance(serializer, OpenApiResponse):
        serializer = serializer.response
    if serializer is UNDECLARED or (action.name in STANDARD_ACTIONS and action.serializer):
        # A custom action may return anything: its serializer_class is only for its input.
        known = described.is_stock and action.name != "destroy" and _has_one_serializer(described)
        serializer = described.serializer() if known else None
    if serializer is None:
        return None
    schema: JSON | None = described.inspector.describe(serializer, "response")
    if schema and action.name == "list":
        has_own_list = hasattr(getattr(serializer, "Meta", None), "list_serializer_class")
        is_paged = described.is_stock and not has_own_list and _pages_as_stock(described)
        schema = _page_of(schema.get("items", schema), view.paginator) if is_paged else None
    return schema if schema and schema.get("type") == "object" else None


def _has_one_serializer(described: Description) -> bool:
    """Whether every caller gets the serializer that was described."""
    viewset = described.action.viewset
    if not is_stock(viewset, generics.GenericAPIView, "get_serializer"):
        return False
    # Choosing by action alone is the common case, and the same for everyone.
    used = usage_of(viewset, "get_serializer_class", []).calls - {"action", "__class__"}
    return bool(described.action.serializer) or all("serializer" in name for name in used)


def _pages_as_stock(described: Description) -> bool:
    paginator, hooks = described.view.paginator, ("paginate_queryset", "get_paginated_response")
    if paginator is None or not is_stock(described.action.viewset, generics.GenericAPIView, *hooks):
        return False
    methods = inspect.getmembers(type(paginator), inspect.isfunction)
    # With no default size, a paginator stands aside and the result is a bare list.
    size = getattr(paginator, "page_size", None) or getattr(paginator, "default_limit", None)
    return bool(size) and all(module_of(method) == pagination.__name__ for _, method in methods)


def _page_of(row: JSON, paginator: Any) -> JSON | None:
    link = {"type": ["object", "null"], "properties": {}, "additionalProperties": True}
    fields = {
        "next": {**link, "description": "The arguments that fetch the next page."},
        "previous": {**link, "description": "The arguments that fetch the previous page."},
        "results": {"type": "array", "items": row},
    }
    if not isinstance(paginator, pagination.CursorPagination):
        fields = {"count": {"type": "integer"}, **fields}
    return None if "$defs" in row else {"type": "object", "properties": fields}


def _is_success(code: Any) -> bool:
    return str(code[0] if isinstance(code, tuple) else code).startswith("2")
