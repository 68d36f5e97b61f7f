from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from mcp_tools.protocol import wire_types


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
