"""A declared tool, with its options and hints."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal, TypedDict, cast

from django.utils.functional import Promise
from pydantic_core import from_json

from mcp_tools.conf import RATE_PATTERN, get_settings
from mcp_tools.declarations.handlers import Handler, blame
from mcp_tools.declarations.permissions import Permission, Rules
from mcp_tools.protocol import JSON, wire_types
from mcp_tools.protocol.headers import Mirrors, find_mirrors
from mcp_tools.protocol.revisions import OLDEST, REVISIONS, Revision
from mcp_tools.schemas.results import json_text, jsonable, wire


class Hint(Mapping[str, bool]):
    """What a tool tells clients about itself. Join hints with | and deny one with ~."""

    READ_ONLY: ClassVar["Hint"]
    DESTRUCTIVE: ClassVar["Hint"]
    IDEMPOTENT: ClassVar["Hint"]
    OPEN_WORLD: ClassVar["Hint"]

    def __init__(self, claims: Mapping[str, bool]) -> None:
        self._claims = dict(claims)

    def __or__(self, other: Mapping[str, bool]) -> "Hint":
        for key, value in other.items():
            if self.get(key, value) != value:
                raise ValueError(f"{key} is both claimed and denied. Keep one of the two.")
        return Hint({**self, **other})

    __ror__ = __or__

    def __invert__(self) -> "Hint":
        return Hint({key: not value for key, value in self.items()})

    def __getitem__(self, key: str) -> bool:
        return self._claims[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._claims)

    def __len__(self) -> int:
        return len(self._claims)

    def __repr__(self) -> str:
        return f"Hint({self._claims})"


Hint.READ_ONLY = Hint({"readOnlyHint": True})
Hint.DESTRUCTIVE = Hint({"destructiveHint": True})
Hint.IDEMPOTENT = Hint({"idempotentHint": True})
Hint.OPEN_WORLD = Hint({"openWorldHint": True})


def hints_in(annotations: Any) -> Mapping[str, Any]:
    """What a tool's `annotations` option says, under the names that clients know."""
    if isinstance(annotations, Mapping):
        return annotations
    if not isinstance(annotations, wire_types.ToolAnnotations):
        raise ValueError("annotations must be Hint flags joined with |, or a mapping.")
    return annotations.model_dump(mode="json", by_alias=True, exclude_none=True)


MAX_NAME_LENGTH = 200

APPROVE_CALL = "mcp_tools.approve_call"

Text = str | Promise
Background = bool | Literal["required", "on_demand"]


class Options(TypedDict, total=False):
    """What tools, resources and prompts all take."""

    name: str
    title: Text
    description: Text
    permission: Rules
    icons: "Sequence[wire_types.Icon | JSON]"
    meta: Mapping[str, Any]


class ToolOptions(Options, total=False):
    annotations: "Mapping[str, Any] | wire_types.ToolAnnotations"
    enabled: bool
    atomic: bool
    timeout: float | None
    throttle: str
    confirm: bool | Text
    streaming: bool
    min_revision: str
    pinned: bool
    background: Background
    approval: bool | str
    rehearse: bool
    undoable: bool
    ui: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Declaration:
    handler: Handler
    name: str
    title: Text = ""
    description: Text = ""
    permission: Rules = None
    icons: "Sequence[wire_types.Icon | JSON]" = ()
    meta: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        with blame(self.handler.location):
            if not re.fullmatch(rf"[^\s<>]{{1,{MAX_NAME_LENGTH}}}", self.name):
                raise ValueError(
                    f"{self.name!r} cannot be a name. Pass name=..., with no spaces and at most "
                    f"{MAX_NAME_LENGTH} characters."
                )
            _ = self.access, self._icons  # Building them is what checks them.

    def prepare(self) -> None:
        """Build the contract now, so that a mistake in it stops start-up rather than a call."""
        _ = self.handler.contract

    @property
    def read_only(self) -> bool:
        return True

    @property
    def time_limit(self) -> float | None:
        return get_settings().TIMEOUT

    @cached_property
    def access(self) -> Permission:
        return Permission(self.permission, read_only=self.read_only)

    def definition(self) -> JSON:
        """What a client on the latest revision is told."""
        fields = {
            "name": self.name,
            "title": str(self.title or ""),
            "description": str(self.description or self.handler.contract.description),
            "icons": self._icons,
            "_meta": from_json(json_text(jsonable(self.meta))),
        }
        return {key: value for key, value in fields.items() if value}

    @cached_property
    def _icons(self) -> list[JSON]:
        return [wire(wire_types.Icon.model_validate(icon)) for icon in self.icons or ()]


@dataclass(frozen=True, eq=False, kw_only=True)
class Tool(Declaration):
    annotations: Mapping[str, Any] = field(default_factory=dict)
    enabled: bool = True
    atomic: bool | None = None
    timeout: float | None = -1  # The TIMEOUT setting, since None means no limit.
    throttle: str = ""
    confirm: bool | Text = False
    streaming: bool = False
    min_revision: str = OLDEST.name
    pinned: bool = False
    background: Background = False
    approval: bool | str = False
    rehearse: bool = False
    undoable: bool | None = None  # By default, whether it is a plain write made from the site.
    ui: str = ""  # The template of its view.

    # Not options: see BuiltIn.
    delegates = False
    is_relay = False
    is_unlisted = False
    ui_arguments = cast(tuple[str, ...], ())
    for_call = admit = cast(Any, None)

    def __post_init__(self) -> None:
        with blame(self.handler.location):
            object.__setattr__(self, "annotations", hints_in(self.annotations))
            if any(map(callable, (self.enabled, self.confirm))):
                raise ValueError("enabled and confirm take no function. See permission=.")
            if self.min_revision not in REVISIONS:
                raise ValueError(f"min_revision must be one of: {', '.join(REVISIONS)}.")
            if self.throttle and not re.match(RATE_PATTERN, self.throttle):
                raise ValueError("throttle must be a rate such as '10/min' or '500/day'.")
            if self.timeout not in (None, -1) and not (self.timeout or 0) > 0:
                raise ValueError("timeout must be a number of seconds, or None for no limit.")
            if not isinstance(self.ui, str):
                raise ValueError("ui must be the name of a template, such as 'shop/orders.html'.")
            if self.ui and not isinstance(self.meta.get("ui", {}), Mapping):
                raise ValueError("meta['ui'] must be a mapping, such as {'prefersBorder': True}.")
            self._check_deferral()
        super().__post_init__()

    def _check_deferral(self) -> None:
        if self.background not in (True, False, "required", "on_demand"):
            raise ValueError("background must be True, 'required' or 'on_demand'.")
        is_permission = isinstance(self.approval, str) and "." in self.approval
        if not (is_permission or isinstance(self.approval, bool)):
            raise ValueError("approval must be True, or a permission such as 'shop.change_order'.")
        if self.rehearse and not self.is_atomic:
            raise ValueError("only a tool with a transaction can be rehearsed, as that rolls back.")

    def prepare(self) -> None:
        _ = self.mirrors  # Which builds the contract too.

    @property
    def read_only(self) -> bool:
        return self.annotations.get("readOnlyHint") is True

    @cached_property
    def is_only_for_views(self) -> bool:
        """Whether a client with MCP Apps keeps it from the model. No other has a use for it."""
        options = self.meta.get("ui")
        return isinstance(options, Mapping) and options.get("visibility") in (["app"], ("app",))

    @property
    def is_atomic(self) -> bool:
        return not self.read_only if self.atomic is None else self.atomic

    @property
    def is_undoable(self) -> bool:
        """Whether putting its rows back takes all of it back, so that an agent may."""
        is_plain = getattr(self.handler, "is_plain_write", False)
        return is_plain if self.undoable is None else self.undoable

    @property
    def time_limit(self) -> float | None:
        return super().time_limit if self.timeout == -1 else self.timeout

    @cached_property
    def mirrors(self) -> Mirrors:
        schema = self.handler.contract.input_schema
        with blame(self.handler.location):
            return find_mirrors(schema)

    def is_offered_on(self, revision: Revision) -> bool:
        return revision.is_at_least(REVISIONS[self.min_revision]) and (
            revision.has_schema_references or not self.handler.contract.is_recursive
        )

    def definition(self) -> JSON:
        contract = self.handler.contract
        definition = {**super().definition(), "inputSchema": contract.input_schema}
        if contract.output_schema:
            definition["outputSchema"] = contract.output_schema
        if self.annotations:
            definition["annotations"] = jsonable(dict(self.annotations))
        return definition
