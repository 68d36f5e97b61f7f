"""What someone who confirms or approves a call is shown, and holding the call to that."""

from dataclasses import dataclass, field
from typing import Any, Self

from django.utils.crypto import salted_hmac

from mcp_tools.changes import comparing
from mcp_tools.changes.data import Changes, RowChange
from mcp_tools.exceptions import ToolError
from mcp_tools.protocol import JSON


@dataclass(frozen=True)
class Rehearsal:
    """What a run did before it was discarded. Its values are exact, and no secret is masked."""

    changes: Changes
    mail: list[JSON] = field(default_factory=list)  # Each has `to`, `subject` and `body`.
    varying: list[str] = field(default_factory=list)  # The fields whose new values always differ.

    @classmethod
    def of(cls, changes: Changes, messages: list[Any], varying: list[str]) -> Self:
        mail = [
            {
                "to": list(map(str, each.recipients())),
                "subject": str(each.subject),
                "body": str(each.body),
            }
            for each in messages
        ]
        return cls(changes, mail, varying)

    @classmethod
    def load(cls, data: JSON) -> Self:
        changes = Changes(rows=data["rows"], unlisted=data["unlisted"], complete=data["complete"])
        return cls(changes, data["mail"], data["varying"])

    def dump(self) -> JSON:
        return {**self.changes, "mail": self.mail, "varying": self.varying}

    @property
    def gist(self) -> str:
        """The same for two runs that do the same. It gives nothing away."""
        signature = comparing.signature(self.changes, self.varying)
        return salted_hmac(__name__, signature, algorithm="sha256").hexdigest()


class Diverged(ToolError):
    """The call would no longer do what was shown. One of the two holds the fresh values."""

    def __init__(
        self, *, rehearsal: Rehearsal | None = None, expected: list[RowChange] | None = None
    ) -> None:
        super().__init__(
            "The call would now make other changes than were shown, so it changed nothing. "
            "Call it again."
        )
        self.rehearsal, self.expected = rehearsal, expected
