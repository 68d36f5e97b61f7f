"""view_ and change_ for an admin that has no rows but one form, as django-constance's has."""

from functools import partial
from typing import Any

from mcp_tools.calls import batches
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.handlers import Bound
from mcp_tools.declarations.tools import Hint
from mcp_tools.exceptions import ToolError
from mcp_tools.modeladmin.base import AdminTool, tidied
from mcp_tools.modeladmin.editing import bind_form
from mcp_tools.modeladmin.pages import get, open_page
from mcp_tools.modeladmin.permissions import Permissions
from mcp_tools.modeladmin.records import values_on
from mcp_tools.modeladmin.steps import THEN
from mcp_tools.protocol import JSON
from mcp_tools.schemas.errors import refuse, unknown_argument
from mcp_tools.schemas.forms import form_schema
from mcp_tools.schemas.results import data_result


class _PageTool(AdminTool):
    page = "changelist"
    model: Any = None
    is_plain_write = False  # What it keeps may be in no table.

    @property
    def title(self) -> str:
        return f"{self.opts.app_config.verbose_name} {self.opts.verbose_name_plural}"


class ViewPageTool(_PageTool):
    verb = "view"
    hints = Hint.READ_ONLY

    @property
    def summary(self) -> str:
        return f"View the values on the admin's page for {self.title}."

    def describe_arguments(self) -> JSON:
        return {"type": "object", "properties": {}}

    def is_allowed(self, permissions: Permissions) -> bool:
        return permissions.may_list(self.admin)

    def prepare(self, arguments: JSON, context: Context) -> Bound:
        tidied(arguments, self.describe_arguments())
        return Bound(lambda: data_result(open_page(context, get(self.url()), values_on)), arguments)


class ChangePageTool(_PageTool):
    verb = "change"

    @property
    def summary(self) -> str:
        return f"Change values on the admin's page for {self.title}."

    @property
    def description(self) -> str:
        return f"{self.summary} Name each as its view tool does. One that is left out is kept."

    def describe_arguments(self) -> JSON:
        if fields := self.outline.page_fields:
            return form_schema(fields, is_new=False)
        return {"type": "object", "properties": {}, "additionalProperties": True}

    def is_allowed(self, permissions: Permissions) -> bool:
        return bool(self.admin.has_change_permission(permissions.request))

    def prepare(self, arguments: JSON, context: Context) -> Bound:
        if batches.is_in_batch():
            raise ToolError(
                "It cannot be in a batch, as it may keep its values where no rollback reaches. "
                "One call of its own can change them all."
            )
        fields = self.outline.page_fields
        # No second form is expected, and to find that out would save the first for good.
        if fields and THEN not in fields and arguments.get(THEN) is not None:
            raise refuse([unknown_argument((THEN,), fields)])
        return open_page(context, get(self.url()), partial(bind_form, self, arguments, context))
