"""<action>_<model>: tick some rows of the list, and run one of its actions."""

import dis
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from django.contrib.admin import ModelAdmin
from django.contrib.admin.actions import delete_selected
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME, ActionForm
from django.contrib.admin.utils import model_format_dict
from django.core.exceptions import PermissionDenied

from mcp_tools.calls import effects
from mcp_tools.conf import get_settings
from mcp_tools.database.watcher import without_queries
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.handlers import Bound, Target
from mcp_tools.declarations.tools import Hint
from mcp_tools.exceptions import ToolError
from mcp_tools.modeladmin.base import AdminTool, tidied
from mcp_tools.modeladmin.deleting import deletion_result, doomed_on, remaining_of
from mcp_tools.modeladmin.describing import Fields, Outline, editable, superuser_request
from mcp_tools.modeladmin.forms import PageForm
from mcp_tools.modeladmin.lists import ListTool
from mcp_tools.modeladmin.pages import Page, post
from mcp_tools.modeladmin.permissions import Permissions
from mcp_tools.modeladmin.secrets import without_masks
from mcp_tools.modeladmin.steps import NEEDS_BROWSER, Ending, Steps
from mcp_tools.protocol import JSON
from mcp_tools.schemas.errors import refuse
from mcp_tools.schemas.forms import form_schema, key_schema, text_of
from mcp_tools.schemas.submissions import Submission, errors_of
from mcp_tools.site import requests
from mcp_tools.sources.html_forms import Filled

_FILTERS: JSON = {
    "type": "object",
    "description": "As the list takes them. Only for rows that it hides unless they are asked for.",
}


@dataclass
class _Selection:
    """The list's own form, filled in."""

    keys: list[str]
    query: str
    submission: Submission
    unused: JSON  # The arguments that only a later page can take.

    def request(self, url: str, **buttons: str) -> requests.Target:
        data = self.submission.data.copy()
        data.update(buttons)
        data["select_across"] = "0"
        data.setlist(ACTION_CHECKBOX_NAME, self.keys)
        return post(url, data, self.submission.files, self.query)


class _ActionSteps(Steps):
    """Django's own page for a deletion is read from its context, which says what would go."""

    doomed: JSON | None = None

    def __init__(self, tool: AdminTool, context: Context, selection: _Selection) -> None:
        super().__init__(tool, context, selection.unused)
        self._action = selection.submission.data["action"]
        self._confirmation = selection.request(tool.url(), post="yes")

    def send(self, form: PageForm, filled: Filled, arguments: JSON, path: str) -> requests.Target:
        target = super().send(form, filled, arguments, path)
        others = {*filled.data.getlist("action")} - {self._action}
        if others and target.path == self._tool.url():  # That one's switch and approval must hold.
            raise ToolError(f"It leads to the action {min(others)}. Use that one's tool instead.")
        return target

    def read(self, page: Page) -> Ending | requests.Target:
        if "deletable_objects" not in page.context or page.redirect:
            return super().read(page)
        page.check()
        if self.doomed:
            raise ToolError(NEEDS_BROWSER)
        self.doomed = doomed_on("deletable_objects", page)
        self.check_all_used()
        return self._confirmation


class ActionTool(AdminTool):
    page = "changelist"

    def __init__(self, outline: Outline, verb: str, name: str, function: Any, label: Any) -> None:
        super().__init__(outline)
        self.verb = verb
        self._name, self._function, self._label = name, function, label
        self._deletes = function is delete_selected
        if self._deletes or name == "delete_selected":
            self.hints = Hint.DESTRUCTIVE

    @property
    def summary(self) -> str:
        label = text_of(self._label)
        with suppress(KeyError, TypeError, ValueError):
            label %= model_format_dict(self.opts)
        return f"{label.rstrip('.')}: an admin action on {self.opts.verbose_name_plural}."

    @property
    def description(self) -> str:
        if not self._may_show_a_page:
            return self.summary
        return f"{self.summary} If it needs more arguments, it will ask for them or name them."

    def describe_arguments(self) -> JSON:
        schema = form_schema(_extra_fields(self.admin.action_form.base_fields), is_new=True)
        schema["properties"] = self._own_arguments | schema["properties"]
        schema["required"] = ["ids", *schema.get("required", ())]
        if self._may_show_a_page:
            schema["additionalProperties"] = True
        return schema

    def is_allowed(self, permissions: Permissions) -> bool:
        return permissions.has_action(self.admin, self._name)

    def prepare(self, arguments: JSON, context: Context) -> Bound:
        own = {name: arguments[name] for name in arguments.keys() & self._own_arguments.keys()}
        rest = {name: value for name, value in arguments.items() if name not in own}
        own = tidied(own, {"type": "object", "properties": self._own_arguments})
        keys, filters = self._keys(own.get("ids")), own.get("filters", {})
        if not isinstance(filters, dict):
            raise refuse(["filters: Input should be an object."])
        lister = ListTool(self.outline)
        query = lister.query_for(filters, context)
        selection = lister.open(query, context, partial(self._select, keys, rest))
        run = partial(self._run, selection, context)
        target = Target(self.model, keys, deletes=self._deletes or self._name == "delete_selected")
        return Bound(run, arguments, lambda: [target])

    @cached_property
    def _own_arguments(self) -> JSON:
        ids = {"type": "array", "items": key_schema(self.opts.pk), "minItems": 1}
        if self.outline.ask("get_list_filter", self.admin.list_filter):
            return {"ids": ids, "filters": _FILTERS}
        return {"ids": ids}

    @cached_property
    def _may_show_a_page(self) -> bool:
        """Where it cannot, an unknown argument is refused before the action has run."""
        is_stock = type(self.admin).response_action is ModelAdmin.response_action
        return not self._deletes and not (is_stock and _returns_nothing(self._function))

    def _keys(self, ids: Any) -> list[Any]:
        if not isinstance(ids, list) or not ids:
            raise refuse(["ids: Send a list of at least one id. Nothing was done."])
        if len(ids) > (limit := get_settings().MAX_ROWS):
            raise refuse([f"ids: Send at most {limit:,} at a time."])
        keys = [self.primary_key(value, f"ids.{index}") for index, value in enumerate(ids)]
        return list(dict.fromkeys(keys))

    def _select(self, keys: list[Any], arguments: JSON, page: Page, changelist: Any) -> _Selection:
        blank = page.context.get("action_form")
        if "action_form" not in page.context:  # The list was made with render().
            blank = self.admin.action_form(auto_id=None)
            blank.fields["action"].choices = self.admin.get_action_choices(page.request)
        if blank is None or self._name not in dict(blank.fields["action"].choices):
            raise PermissionDenied("Your list does not offer this action.")
        rows = changelist.get_queryset(page.request).filter(pk__in=keys)
        found = set(rows.prefetch_related(None).values_list("pk", flat=True))
        if missing := [str(key) for key in keys if key not in found]:
            problem = f"Your list has no {self.opts.verbose_name} with the id"
            hint = " If it hides them, pass the filters that show them as `filters`."
            hint *= bool(changelist.filter_specs)
            raise ToolError(f"{problem} {', '.join(missing[:20])}. Nothing was done.{hint}")
        fields, submission = _extra_fields(blank.fields), Submission()
        later = arguments.keys() - fields.keys() if self._may_show_a_page else set()
        now = {name: value for name, value in arguments.items() if name not in later}
        given = submission.tidy(
            without_masks(now, blank, fields, submission), fields, self._own_arguments
        )
        submission.fill(blank, {**given, "action": self._name})
        submission.check()
        form = self.admin.action_form(submission.data, submission.files)
        form.fields["action"].choices = blank.fields["action"].choices
        if not form.is_valid():  # The admin would only say that no action was selected.
            raise refuse(list(errors_of(form, given)))
        later -= {*get_settings().IGNORED_ARGUMENTS}
        unused = {name: value for name, value in arguments.items() if name in later}
        return _Selection(list(map(str, keys)), page.request.GET.urlencode(), submission, unused)

    def _run(self, selection: _Selection, context: Context) -> JSON:
        if self._may_show_a_page:  # Only running it tells whether it can be done with these.
            effects.hold()
        steps = _ActionSteps(self, context, selection)
        steps.is_deletion, steps.may_go_on = self._deletes, self._may_show_a_page
        ending = steps.take(selection.request(self.url(), index="0"))
        if steps.doomed and not ending.file:
            remaining = remaining_of(self.stored_rows, selection.keys)
            return deletion_result(ending.data | steps.doomed, remaining, ending.notes)
        return ending.result()


def _extra_fields(fields: Fields) -> Fields:
    return editable({n: field for n, field in fields.items() if n not in ActionForm.base_fields})


def actions_of(admin: Any) -> dict[str, tuple[Any, Any]]:
    """Each action's function and description, by name, whoever may use it."""
    if admin.actions is None:
        return {}
    declared = [*(name for name, _ in admin.admin_site.actions), *admin.actions]
    actions = [admin.get_action(each) for each in declared]
    if type(admin).get_actions is not ModelAdmin.get_actions:  # It may add some.
        actions += (without_queries(lambda: admin.get_actions(superuser_request())) or {}).values()
    found = {}
    for action in filter(None, actions):
        if isinstance(action, tuple | list):  # Before Django 6.1.
            function, name, label = action
        else:
            function, name, label = action.func, action.name, action.plural_description
        found[name] = (function, label)
    return found


def _returns_nothing(function: Any) -> bool:
    """Whether its bytecode plainly returns None on every path, so that it shows no page.

    The only other way to know is to run it, and no rollback takes back a call to another service.
    """
    if not hasattr(function, "__code__"):
        return False
    previous = None
    for instruction in dis.get_instructions(function.__code__):
        if instruction.opname.startswith("RETURN_") and not _gives_none(instruction, previous):
            return False
        previous = instruction
    return True


def _gives_none(instruction: dis.Instruction, previous: dis.Instruction | None) -> bool:
    if instruction.opname == "RETURN_CONST":
        return instruction.argval is None
    if previous is None or instruction.is_jump_target:  # Another path may bring another value.
        return False
    return previous.opname.endswith("_CONST") and previous.argval is None
