"""What the tools of a ModelAdmin have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from django.contrib.admin.utils import quote
from django.core.checks import CheckMessage
from django.core.exceptions import ValidationError
from django.db import DEFAULT_DB_ALIAS, router
from django.db.models import BigIntegerField, QuerySet
from django.utils.choices import CallableChoiceIterator

from mcp_tools.database.transactions import ensure_atomic
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.handlers import Bound, Contract, blame
from mcp_tools.modeladmin.describing import Outline
from mcp_tools.modeladmin.pages import url_of
from mcp_tools.modeladmin.permissions import Permissions, site_warnings
from mcp_tools.protocol import JSON
from mcp_tools.schemas.arguments import Tidier
from mcp_tools.schemas.errors import refuse
from mcp_tools.schemas.forms import choices_in, key_schema
from mcp_tools.schemas.json_schema import describe_choices, published_input
from mcp_tools.schemas.results import data_result, with_notice
from mcp_tools.sources.selection import selectable

MAX_LEGEND = 20  # Of one field's choices, in a description that every conversation pays for.


class AdminTool(ABC):
    """Both a Handler and its Contract.

    Every caller is given the same schema, but arguments are checked against the caller's own page.
    """

    verb: str
    page: str  # The end of its view's URL name.
    hints: Mapping[str, bool] = {}

    is_async = is_recursive = hides_arguments = False
    is_lazy = has_own_request = is_from_site = True
    output_schema = None  # Columns and fields differ from one user to the next.

    def __init__(self, outline: Outline) -> None:
        self.outline, self.admin = outline, outline.admin
        self.opts = self.admin.opts

    @property
    @abstractmethod
    def summary(self) -> str: ...

    @abstractmethod
    def describe_arguments(self) -> JSON: ...

    @abstractmethod
    def is_allowed(self, permissions: Permissions) -> bool: ...

    @abstractmethod
    def prepare(self, arguments: JSON, context: Context) -> Bound:
        """Check all that can be checked without writing."""

    @property
    def model(self) -> Any:
        return self.admin.model

    @property
    def location(self) -> str:
        return f"{self.admin.admin_site.name}:{self.opts.label}.{self.verb}"

    @property
    def is_plain_write(self) -> bool:
        """Whether an agent may undo it, unless the tool's options say otherwise."""
        return self.verb in ("add", "change", "delete")

    @property
    def form_arguments(self) -> list[str] | None:
        """Any page of a write may turn out to be a form of the site's own."""
        return None if self.hints.get("readOnlyHint") else []

    @cached_property
    def contract(self) -> Contract:
        if self.hints.get("readOnlyHint"):
            return selectable(self)
        return selectable(self, is_write=True) if self.page in ("add", "change") else self

    @property
    def description(self) -> str:
        return self.summary

    def with_legend(self, names: Iterable[Any]) -> str:
        """The summary, and what the codes in these fields mean. An inline's are named with dots."""
        parts = []
        for name, column in self.outline.columns(names).items():
            if has_legend(column) and (legend := describe_choices(choices_in(column))):
                parts.append(f"{name} {legend}")
        return f"{self.summary} Codes: {', '.join(parts)}." if parts else self.summary

    @cached_property
    def input_schema(self) -> JSON:
        with blame(self.location):
            return published_input(self.describe_arguments())

    def is_plainly_sound(self) -> bool:
        return True

    def check(self) -> list[CheckMessage]:
        return site_warnings(self.admin.admin_site) if self.verb == "list" else []

    def bind(self, arguments: JSON, context: Context) -> Bound:
        bound = self.prepare(arguments, context)
        if self.hints.get("readOnlyHint"):
            return bound

        def run() -> Any:
            with ensure_atomic(self.database, lambda: context.cancelled):
                return bound.run()

        return bound._replace(run=run)

    def tool_result(self, value: JSON) -> JSON:
        return value

    @property
    def url_name(self) -> str:
        return f"{self.opts.app_label}_{self.opts.model_name}_{self.page}"

    def url(self, *ids: Any) -> str:
        return url_of(self.admin.admin_site, self.url_name, *(quote(str(each)) for each in ids))

    @property
    def list_url(self) -> str:
        """All the views of its admin are below this."""
        name = f"{self.opts.app_label}_{self.opts.model_name}_changelist"
        return url_of(self.admin.admin_site, name)

    @property
    def database(self) -> str:
        return router.db_for_write(self.model) if self.model else DEFAULT_DB_ALIAS

    @property
    def stored_rows(self) -> "QuerySet[Any]":
        """All of them, whatever the admin or the model's manager hides."""
        return QuerySet(self.model, using=self.database)

    @property
    def id_schema(self) -> JSON:
        return {
            "type": "object",
            "properties": {"id": key_schema(self.opts.pk)},
            "required": ["id"],
        }

    def id_in(self, arguments: JSON) -> Any:
        """The primary key, which is the only argument. Raises InvalidArguments."""
        return self.primary_key(tidied(arguments, self.id_schema).get("id"), "id")

    def primary_key(self, value: Any, name: str) -> Any:
        if value in (None, ""):
            raise refuse([f"{name}: Field required"])
        if isinstance(value, dict | list | bool):
            raise refuse([f"{name}: Input should be an id."])
        try:
            key = self.opts.pk.to_python(value)
        except ValidationError as error:
            raise refuse([f"{name}: {message}" for message in error.messages]) from None
        if isinstance(key, int) and abs(key) > BigIntegerField.MAX_BIGINT:
            raise refuse([f"{name}: No id is this large."])
        return key


def has_legend(column: Any) -> bool:
    """Choices that a function gives may differ from one call to the next."""
    choices = column.choices
    is_fixed = choices is not None and not isinstance(choices, CallableChoiceIterator)
    return is_fixed and len(column.flatchoices) <= MAX_LEGEND


def tidied(arguments: JSON, schema: JSON) -> JSON:
    """Raises InvalidArguments."""
    tidier = Tidier(schema)
    arguments = tidier.tidy(arguments)
    if tidier.problems:
        raise refuse(tidier.problems)
    return arguments


def result_of(data: JSON, notes: list[str]) -> JSON:
    """A result with the data, followed by the admin's messages."""
    return with_notice(data_result(data), "\n".join(notes)) if notes else data_result(data)
