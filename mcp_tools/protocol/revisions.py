"""Everything that differs between protocol revisions, one row for each.

Code outside this package asks a revision what it can do. It never compares dates.
"""

from dataclasses import dataclass

from mcp_tools.protocol.errors import InvalidParams, UnsupportedVersion, quoted

_SHARED_METHODS = frozenset(
    {
        "completion/complete",
        "prompts/get",
        "prompts/list",
        "resources/list",
        "resources/read",
        "resources/templates/list",
        "tools/call",
        "tools/list",
    }
)
_SESSION_METHODS = _SHARED_METHODS | {
    "initialize",
    "logging/setLevel",
    "ping",
    "resources/subscribe",
    "resources/unsubscribe",
}
_STATELESS_METHODS = _SHARED_METHODS | {
    "server/discover",
    "subscriptions/listen",
    "tasks/cancel",
    "tasks/get",
    "tasks/update",
}


@dataclass(frozen=True, eq=False)
class Revision:
    name: str
    methods: frozenset[str] = _SESSION_METHODS
    # With sessions: a handshake, pushed questions, and cancellation by notification only.
    # Without: per-request _meta, mirrored headers, resultType, and cancellation by closing.
    has_sessions: bool = True
    has_batches: bool = False
    has_null_ids: bool = False  # In an error whose request had no readable id.
    has_structured_content: bool = True
    has_resource_links: bool = True
    has_schema_references: bool = False
    has_rich_forms: bool = True  # Defaults, titled choices and multiple choice.
    has_elicitation_ids: bool = False
    has_tasks: bool = False  # The extension, which a client must also declare.
    elicitation_modes: tuple[str, ...] = ("form", "url")
    # Fields of definitions and content blocks that this revision does not define.
    missing_fields: frozenset[str] = frozenset()
    resource_not_found: int = -32002

    def is_at_least(self, other: "Revision") -> bool:
        return self.name >= other.name


REVISIONS = {
    revision.name: revision
    for revision in (
        Revision(
            "2025-03-26",
            has_batches=True,
            has_null_ids=True,
            has_structured_content=False,
            has_resource_links=False,
            has_rich_forms=False,
            elicitation_modes=(),
            missing_fields=frozenset({"_meta", "icons", "lastModified", "outputSchema", "title"}),
        ),
        Revision(
            "2025-06-18",
            has_null_ids=True,
            has_rich_forms=False,
            elicitation_modes=("form",),
            missing_fields=frozenset({"icons"}),
        ),
        Revision("2025-11-25", has_elicitation_ids=True),
        Revision(
            "2026-07-28",
            methods=_STATELESS_METHODS,
            has_sessions=False,
            has_schema_references=True,
            has_tasks=True,
            resource_not_found=InvalidParams.code,
        ),
    )
}
OLDEST, *_, LATEST = REVISIONS.values()
SESSION_REVISIONS = {name: row for name, row in REVISIONS.items() if row.has_sessions}


def get_revision(name: str) -> Revision:
    if name not in REVISIONS:
        raise UnsupportedVersion(
            f"Protocol version {quoted(name)} is not supported.",
            data={"supported": list(reversed(REVISIONS)), "requested": name},
        )
    return REVISIONS[name]


def negotiate(requested: str) -> Revision:
    """The revision that initialize settles on: the client's, or else our counter-offer."""
    return SESSION_REVISIONS.get(requested) or SESSION_REVISIONS[max(SESSION_REVISIONS)]
