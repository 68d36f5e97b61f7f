"""The rows that a caller may find by name: those that their own tools for the model reach.

A tool says so by having `model` and `rows_reached(context, condition, shows_names)`. With
`shows_names`, it leaves out each row whose name says more than the tool shows of it.
"""

from contextlib import suppress
from functools import partial
from typing import Annotated, Any

from django.core.exceptions import PermissionDenied, ValidationError
from django.db import models
from django.http import Http404
from pydantic import AfterValidator, ValidationInfo, WithJsonSchema
from pydantic_core import PydanticCustomError

from mcp_tools.calls.access import Gate
from mcp_tools.calls.callers import Caller
from mcp_tools.changes.visibility import Viewer
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.tools import Tool
from mcp_tools.exceptions import ToolError
from mcp_tools.protocol.errors import quoted
from mcp_tools.schemas.choices import Names, Related, names_of
from mcp_tools.schemas.errors import Misfit
from mcp_tools.schemas.json_schema import row_schema


def row_argument(model: Any) -> Any:
    """A type that pydantic validates by finding one of the model's rows, by its id or its name."""
    kind = model._meta.verbose_name

    def find(value: Any, context: Context) -> Any:
        rows, related = model._default_manager.all(), _findable(context, model)
        related.exists = lambda key: rows.filter(pk=key).exists()
        key = related.id_for(value)
        with suppress(ValidationError, ValueError, OverflowError, model.DoesNotExist):
            return rows.get(pk=key)
        raise Misfit(f"No {kind} has the id {quoted(str(key))}.")

    def validate(value: Any, info: ValidationInfo) -> Any:
        assert isinstance(info.context, Context)
        try:
            return find(value, info.context)
        except Misfit as misfit:
            raise PydanticCustomError("row", "{problem}", {"problem": str(misfit)}) from None

    schema = {**row_schema(model), "minLength": 1}
    return Annotated[Any, AfterValidator(validate), WithJsonSchema(schema)]


def _findable(context: Context, model: Any) -> Related:
    """Where there is no tool to ask, a name is found if the site's admin or permissions show it."""
    caller, key = caller_of(context), model._meta.pk
    related = related_by_tools(context, model, key, shows_names=True)
    tools = tools_for(model, caller.registry)
    # An admin's tools cannot be asked from inside a site pass, but the admin itself can.
    has_admin = any(hasattr(tool.handler, "admin") for tool in tools)
    if tools and not (has_admin and caller.site_request is not None):
        return related
    viewer = Viewer(caller.site_request or context.request)

    def readable(names: Names) -> Names:
        seen = viewer.names((model, str(each)) for each in names)
        return {each: name for each, name in names.items() if seen.get((model, str(each))) == name}

    load = partial(names_of, model._default_manager.all(), key, str)
    return Related(key, load, related.exists, readable)


def related_by_tools(context: Context, model: Any, key: Any, *, shows_names: bool) -> Related:
    """`key` is the field that stands for a row."""
    caller = caller_of(context)
    tools = tools_for(model, caller.registry)
    if caller.site_request is not None:  # Leaving an inner site pass may end the outer's tenant.
        tools = [tool for tool in tools if not tool.handler.has_own_request]

    def load(condition: models.Q) -> tuple[Names, bool]:
        if keys_reached(tools, key, set(), context, shows_names) is None:
            return {}, True
        return caller.in_site(partial(names_of, models.QuerySet(model), key, str, condition))

    def readable(names: Names) -> Names:
        if not (key.primary_key or isinstance(key, models.SlugField)):
            # Such a column, an email address say, may be one that no tool shows.
            names = {each: name for each, name in names.items() if str(each) in name}
        keys = names and keys_reached(tools, key, set(names), context, shows_names)
        return {each: name for each, name in names.items() if each in (keys or ())}

    def exists(value: Any) -> bool:
        if key.primary_key:
            return bool(keys_reached(tools, key, {value}, context, False))
        return caller.in_site(models.QuerySet(model).filter(**{key.name: value}).exists)

    return Related(key, load, exists, readable)


def caller_of(context: Context) -> Caller:
    state: Any = context._call
    caller: Caller = state.caller
    return caller


def tools_for(model: Any, registry: Registry) -> list[Tool]:
    """Lists come first, as they answer for many rows at once."""
    tools = [
        tool
        for tool in registry.tools.values()
        if (own := getattr(tool.handler, "model", None))
        and own._meta.concrete_model is model._meta.concrete_model
    ]
    return sorted(tools, key=lambda tool: not tool.name.startswith("list"))


def keys_reached(
    tools: list[Tool], key: Any, keys: set[Any], context: Context, shows_names: bool
) -> set[Any] | None:
    """Which of the keys the caller's own tools reach. None if the caller has no such tool.

    Each tool makes a site pass of its own, so this is never asked inside one.
    """
    caller = caller_of(context)
    found: set[Any] | None = None
    for tool in tools:
        rows_reached = getattr(tool.handler, "rows_reached", None)
        # A new gate for each, as one that is asked twice takes it for a listing.
        if not rows_reached or Gate(caller).refusal(caller.catalog.entry(caller.registry, tool)):
            continue
        found = found or set()
        with suppress(PermissionDenied, Http404, ToolError):
            if keys - found:
                condition = models.Q((f"{key.attname}__in", keys - found))
                rows = rows_reached(context, condition, shows_names)
                found |= {getattr(row, key.attname) for row in rows}
        if keys <= found:
            break
    return found
