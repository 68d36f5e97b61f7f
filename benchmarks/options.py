"""What the command line chose."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    quick: bool
    python: str
    rows: list[str]
    seconds: float | None
    profile: Path | None
