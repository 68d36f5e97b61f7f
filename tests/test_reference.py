"""docs/reference.md lists every public name, and nothing that does not exist."""

import argparse
import ast
import inspect
import re
from importlib import import_module
from pkgutil import resolve_name

import pytest
from django.core.files.uploadedfile import UploadedFile
from django.http import HttpRequest

from mcp_tools import Answer, Context, Hint, Registry
from mcp_tools.declarations.registry import FunctionToolOptions, PromptOptions, ResourceOptions
from mcp_tools.management.commands.mcp import Command
from mcp_tools.middleware import Call
from mcp_tools.testing import MCPClient
from tests.support.docs import PAGES, blocks_of, code_in, table_under
from tests.support.sites import ROOT

PAGE = "docs/reference.md"
HEADINGS = re.findall(r"^### `([\w.]+)`$", (ROOT / PAGE).read_text(), re.M)
CLASSES = [name for name in HEADINGS if name.rpartition(".")[2][0].isupper()]
MODULES = [name for name in HEADINGS if name not in CLASSES]

# What other modules of the package use, and projects must not.
INTERNAL_MODULES = {"mcp_tools.database"}
INTERNAL_NAMES = {
    "mcp_tools.models": {
        "BrowserState",
        "CallHistory",
        "Cancellation",
        "Event",
        "Heartbeat",
        "LostReply",
        "RateCount",
        "PushedQuestion",
        "Reversal",
        "SpentState",
        "StoredFile",
        "Subscription",
    },
    "mcp_tools.Registry": {
        "add_source",
        "add_tool",
        "built_in_name",
        "built_ins",
        "find_resource",
        "find_tool",
        "key",
        "left_out",
        "prompts",
        "resources",
        "tools",
    },
    "mcp_tools.Hint": {"get", "items", "keys", "values"},
}


def entries_under(heading):
    """Each name in the first column, with its signature if the page gives one."""
    cells = [row[0] for row in table_under(PAGE, heading)]
    return {code.partition("(")[0]: code for cell in cells for code in code_in(cell)}


def parameters_of(function):
    """Their names, kinds and defaults. A default that is not a literal is written as `...`."""
    found = []
    for each in inspect.signature(function).parameters.values():
        try:
            default = ast.literal_eval(repr(each.default))
        except (SyntaxError, ValueError):
            default = each.empty if each.default is each.empty else ...
        if each.name != "self":
            found.append((each.name, each.kind, default))
    return found


def instances():
    request = HttpRequest()
    request.user = None
    context = Context(request, "", None)
    return [
        Answer("accept", None),
        Call("", "", {}, context, None),
        context,
        Hint.READ_ONLY,
        MCPClient(),
        Registry("reference"),
    ]


def test_every_module_that_exports_names_is_listed():
    exporting = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for path in (ROOT / "mcp_tools").rglob("*.py")
        if re.search(r"^__all__\b", path.read_text(), re.M)
    }
    assert set(MODULES) == exporting - INTERNAL_MODULES


@pytest.mark.parametrize("module", MODULES)
def test_a_modules_names_are_those_that_it_exports(module):
    exported = set(import_module(module).__all__) - INTERNAL_NAMES.get(module, set())
    assert entries_under(f"`{module}`").keys() == exported


@pytest.mark.parametrize("name", CLASSES)
def test_a_classs_members_are_those_that_it_has(name):
    (instance,) = [each for each in instances() if type(each) is resolve_name(name)]
    members = {each for each in dir(instance) if not each.startswith("_")}
    assert entries_under(f"`{name}`").keys() == members - INTERNAL_NAMES.get(name, set())


def test_the_signatures_are_the_real_ones():
    listed, real = {}, {}
    for owner in HEADINGS:
        for name, code in entries_under(f"`{owner}`").items():
            if "(" in code:
                exec(f"def {code}: ...", namespace := {})
                listed[owner, name] = parameters_of(namespace[name])
                real[owner, name] = parameters_of(getattr(resolve_name(owner), name))
    assert listed and listed == real


@pytest.mark.parametrize(
    "decorator, options",
    [("tool", FunctionToolOptions), ("resource", ResourceOptions), ("prompt", PromptOptions)],
)
def test_the_options_are_those_that_each_decorator_takes(decorator, options):
    rows = [row for row in table_under(PAGE, "Options") if decorator in code_in(row[1])]
    assert {name for row in rows for name in code_in(row[0])} == options.__annotations__.keys()


def test_the_guide_explains_every_option_of_a_tool():
    explained = {
        name for row in table_under("docs/tools.md", "Options") for name in code_in(row[0])
    }
    assert explained == FunctionToolOptions.__annotations__.keys()


def test_every_built_in_tool_is_listed():
    listed = {name for row in table_under(PAGE, "Built-in tools") for name in code_in(row[0])}
    registry = Registry("every-built-in", listing="search")

    @registry.tool
    def attach(scan: UploadedFile) -> None: ...

    assert listed == registry.built_ins.keys()


def test_the_actions_and_their_flags_are_the_commands():
    def flags_in(usage):
        return set(re.findall(r"--[\w-]+", usage))

    usages = [code for row in table_under(PAGE, "The command") for code in code_in(row[0])]
    Command().add_arguments(parser := argparse.ArgumentParser())
    (actions,) = [each.choices for each in parser._actions if each.dest == "action"]
    assert {usage.split()[0]: flags_in(usage) for usage in usages} == {
        name: flags_in(each.format_usage()) for name, each in actions.items()
    }


def test_the_examples_import_only_listed_names():
    imported = {
        (node.module, alias.name)
        for page in PAGES
        for block in blocks_of(page, "python")
        for node in ast.walk(ast.parse(block))
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "mcp_tools"
        for alias in node.names
    }
    listed = {(module, name) for module in MODULES for name in entries_under(f"`{module}`")}
    assert imported and imported <= listed
