"""An action's URL variables and query parameters."""

from dataclasses import replace
from typing import Any

from django.db.models import QuerySet
from django.urls import converters
from rest_framework.settings import api_settings

from mcp_tools.drf import backends
from mcp_tools.drf.actions import Action
from mcp_tools.drf.queries import Parameter
from mcp_tools.drf.sources import Usage
from mcp_tools.protocol import JSON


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
        traits = {each["name"]: each[backends.TRAITS] for each in (*paging, *filters)}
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
            if backends.is_idle_search(backend, view):
                self.reserved.add(backend.search_param)
            else:
                found += backends.filter_parameters(backend, self._inspector, model)
        return found

    def _paging(self, taken: set[str]) -> list[JSON]:
        if not {"paginate_queryset", "paginator"} & self._usage.calls:
            return []
        if not (paginator := self._inspector.make_paginator()):
            return []
        self.renamed_paging = backends.rename_paging(paginator, taken)
        return backends.paging_parameters(paginator, self._inspector)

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
        schema = {**_without_null(schema), "description": declared.get("description")}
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


def _without_null(schema: JSON) -> JSON:
    """A query has no null, so to offer one would suggest that it finds the rows with no value."""
    schema = {key: value for key, value in schema.items() if key != "nullable"}
    if isinstance(schema.get("type"), list):
        types = [name for name in schema["type"] if name != "null"]
        schema["type"] = types[0] if len(types) == 1 else types
    if "enum" in schema:
        schema["enum"] = [choice for choice in schema["enum"] if choice is not None]
    if isinstance(schema.get("items"), dict):
        schema["items"] = _without_null(schema["items"])
    return schema
