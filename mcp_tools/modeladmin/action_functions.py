"""Which actions an admin has, and what can be told of one without running it."""

import dis
from typing import Any

from django.contrib.admin import ModelAdmin

from mcp_tools.modeladmin.stand_ins import stand_in_request, without_queries


def actions_of(admin: Any) -> dict[str, tuple[Any, Any]]:
    """Each action's function and description, by name, whoever may use it."""
    if admin.actions is None:
        return {}
    declared = [*(name for name, _ in admin.admin_site.actions), *admin.actions]
    actions = [admin.get_action(each) for each in declared]
    if type(admin).get_actions is not ModelAdmin.get_actions:  # It may add some.
        actions += (without_queries(lambda: admin.get_actions(stand_in_request())) or {}).values()
    found = {}
    for action in filter(None, actions):
        if isinstance(action, tuple | list):  # Before Django 6.1.
            function, name, label = action
        else:
            function, name, label = action.func, action.name, action.plural_description
        found[name] = (function, label)
    return found


def returns_nothing(function: Any) -> bool:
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
