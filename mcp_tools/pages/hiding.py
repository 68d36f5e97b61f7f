"""What a page's HTML has but does not show, and gives a person no way to reveal.

Style sheets are not read, so this goes by attributes and by two well-known classes.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mcp_tools.sources.html_forms import CONTROLS, NEW_ROW

if TYPE_CHECKING:
    from selectolax.lexbor import LexborNode as Node

_HIDING_STYLE = re.compile(r"(?:^|;)\s*(?:display\s*:\s*none|visibility\s*:\s*hidden)", re.I)
_HIDING_CLASSES = {"d-none", "hidden"}
_SHOWN_AT_SOME_WIDTH = re.compile(r"\bd-(?:sm|md|lg|x+l)-|\b(?:sm|md|lg|2?xl):")
_CANDIDATES = ":is([hidden], [style*=none i], [style*=hidden i], .d-none, .hidden)"
# Tabs, menus and dialogs, and the controls that sites hide in order to draw their own.
_REVEALED = (
    "body, [hidden=until-found], [role=tabpanel], [role=dialog], [role=menu], [x-show], .modal, "
    ".tab-pane, .collapse, .dropdown-menu, option, select, [type=checkbox], [type=radio], "
    "[type=file]"
)
# Each names an element that a click reveals, or uses.
_POINTERS = ("aria-controls", "data-target", "data-bs-target", "onclick", "for", "form")


def hidden_in(body: Node) -> list[Node]:
    """The outermost of such elements."""
    if not (nodes := list(filter(_is_hidden, body.css(_CANDIDATES)))):
        return []
    passed = {each.mem_id for each in body.css(f"{_CANDIDATES}:is({_REVEALED})")}
    targets, found = set(_targets_in(body)), []
    for node in nodes:
        if node.mem_id in passed or node.id in targets or node.css_first(f"[name*={NEW_ROW}]"):
            continue
        found.append(node)
        passed.update(each.mem_id for each in node.css(_CANDIDATES))
    return found


def keep_only_controls(nodes: list[Node]) -> set[int]:
    """Take their words out, and give the mem_id of each form and control, which still count."""
    for node in nodes:
        for each in list(node.traverse(include_text=True)):
            if each.is_element_node:
                for name in each.attributes.keys() & {"alt", "aria-label", "title"}:
                    del each.attrs[name]
            elif each.parent and each.parent.tag not in ("option", "textarea"):
                each.decompose()
    return {each.mem_id for node in nodes for each in node.css(f"form, {CONTROLS}")}


def _is_hidden(node: Node) -> bool:
    attributes = node.attributes
    if "hidden" in attributes or _HIDING_STYLE.search(attributes.get("style") or ""):
        return True
    classes = attributes.get("class") or ""
    return bool(_HIDING_CLASSES & {*classes.split()}) and not _SHOWN_AT_SOME_WIDTH.search(classes)


def _targets_in(body: Node) -> Iterator[str]:
    for name in _POINTERS:
        for node in body.css(f"[{name}]"):
            yield from re.findall(r"[\w-]+", node.attrs.sget(name))
    yield from (node.attrs.sget("href")[1:] for node in body.css("a[href^='#']"))
