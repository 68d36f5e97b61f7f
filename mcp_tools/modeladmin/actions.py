"""<action>_<model>: tick some rows of the list, and run one of its actions."""

import dis
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from django.contrib.admin import ModelAdmin
from django.contrib.admin.actions import delete_selected
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME, ActionForm
from django.contrib.admin.utils import model_format_dict
from django.core.exceptions import PermissionDenied
from django.urls import Resolver404, get_script_prefix, resolve

from mcp_tools.calls import batches, effects
from mcp_tools.conf import get_settings
from mcp_tools.database.watcher import without_queries
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.handlers import Bound, Target
from mcp_tools.declarations.tools import Hint
from mcp_tools.exceptions import ToolError
from mcp_tools.files import ReturnedFile
from mcp_tools.modeladmin.base import AdminTool, result_of, tidied
from mcp_tools.modeladmin.deleting import deletion_result, doomed_on, remaining_of
from mcp_tools.modeladmin.describing import Fields, Outline, editable, superuser_request
from mcp_tools.modeladmin.intermediate import NEEDS_BROWSER, Step, fill_form
from mcp_tools.modeladmin.lists import ListTool
from mcp_tools.modeladmin.pages import Page, open_page, post
from mcp_tools.modeladmin.permissions import Permissions
from mcp_tools.modeladmin.secrets import (
    secrets_out_of_reach,
    without_masks,
)
from mcp_tools.protocol import JSON
from mcp_tools.schemas.errors import refuse, unknown_argument
from mcp_tools.schemas.forms import form_schema, key_schema, text_of
from mcp_tools.schemas.results import text_result
from mcp_tools.schemas.submissions import Submission, errors_of
from mcp_tools.sources.querydicts import WatchedDict

MAX_STEPS = 5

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
        if blank is None or self._name not in dict(blank.fields["action"].choices):
            raise PermissionDenied("Your list does not offer this action.")
        rows = changelist.get_queryset(page.request).filter(pk__in=keys)
        found = set(rows.prefetch_related(None).values_list("pk", flat=True))
        if missing := [str(key) for key in keys if key not in found]:
            problem = f"Your list has no {self.opts.verbose_name} with the id"
            raise ToolError(f"{problem} {', '.join(missing[:20])}. Nothing was done.")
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
        step = Step(selection.submission, {"index": "0"})
        for _ in range(MAX_STEPS):
            data = selection.submission.data.copy()
            for name, values in step.submission.data.lists():
                data.setlist(name, values)
            data.update(step.buttons)
            data["action"], data["select_across"] = self._name, "0"
            data.setlist(ACTION_CHECKBOX_NAME, selection.keys)
            target = post(step.path or self.url(), data, step.submission.files, selection.query)
            read = partial(self._read, selection, step, context)
            outcome = open_page(context, target, read, self._guarded, log_counts=not self._deletes)
            if not isinstance(outcome, Step):
                return outcome
            step = outcome
        raise ToolError(NEEDS_BROWSER)

    @contextmanager
    def _guarded(self, request: Any) -> Iterator[None]:
        request.POST = WatchedDict.of(request.POST)
        if self._deletes:  # Deleting a user takes their tokens too.
            yield
            return
        if hasattr(request, "session"):
            request.session.keys()  # Load it before its table is closed: the action may read it.
        with secrets_out_of_reach():
            yield

    def _read(self, selection: _Selection, step: Step, context: Context, page: Page) -> JSON | Step:
        if "deletable_objects" in page.context and not page.redirect:
            page.check()
            if step.doomed:
                raise ToolError(NEEDS_BROWSER)
            return Step(
                step.submission, {"post": "yes"}, doomed=doomed_on("deletable_objects", page)
            )
        if not (page.redirect or _is_download(page.response) or page.response.status_code >= 400):
            list_fields = set(self.admin.action_form.base_fields)
            return fill_form(page, step, selection.unused, list_fields, context)
        if unused := [name for name, value in selection.unused.items() if value is not None]:
            known = self.input_schema["properties"]
            problems = [unknown_argument((name,), known) for name in unused]
            raise refuse([*problems, "The action was tried, and its changes and mail were undone."])
        has_saved = page.has_saved
        warnings = page.warnings(has_saved=has_saved, has_mailed=page.has_mailed)
        if warnings and batches.is_in_batch():  # That is how an action says that it skipped rows.
            raise page.refusal("")
        if page.redirect and not _is_result_page(page) and (self._may_show_a_page or not has_saved):
            raise ToolError(f"{NEEDS_BROWSER} It goes on at {page.response['Location']}")
        if step.fields and not step.fields & page.request.POST.reads.keys:  # It went unread.
            raise ToolError(NEEDS_BROWSER)
        return self._result(selection, step, context, page, warnings if page.has_error else [])

    def _result(
        self, selection: _Selection, step: Step, context: Context, page: Page, notes: list[str]
    ) -> JSON:
        said = page.report()
        if _is_download(response := page.response):
            blocks = text_result("\n".join(said))["content"] if said else []
            return {"content": [ReturnedFile(response, context.request).block(), *blocks]}
        if step.doomed:
            remaining = remaining_of(self.stored_rows, selection.keys)
            return deletion_result({"messages": said, **step.doomed}, remaining, notes)
        return result_of({"messages": said}, notes)


def _extra_fields(fields: Fields) -> Fields:
    return editable({n: field for n, field in fields.items() if n not in ActionForm.base_fields})


def _is_download(response: Any) -> bool:
    is_page = response.get("Content-Type", "").startswith("text/html")
    is_file = response.has_header("Content-Disposition") or not is_page
    return response.status_code == 200 and is_file


def _is_result_page(page: Page) -> bool:
    """Whether a redirect leads to a list or a row, rather than to a step that is still to take."""
    assert page.redirect is not None
    if page.redirect.netloc not in ("", page.request.get_host()):
        return False
    try:
        match = resolve("/" + page.redirect.path.removeprefix(get_script_prefix()))
    except Resolver404:
        return False
    name = match.url_name or ""
    if hasattr(match.func, "model_admin") and name.endswith(("_changelist", "_change")):
        return True
    return "admin" in match.app_names and name == "index"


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
    """Whether its bytecode plainly returns None on every path, so that it shows no page."""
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
