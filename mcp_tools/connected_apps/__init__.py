"""The clients and tokens that act as a user: listing them, and taking their access back."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.utils.translation import gettext as _


@dataclass(frozen=True, kw_only=True)
class App:
    """One token, or all that one user has granted to one OAuth client."""

    key: str
    user: Any
    name: str
    can_write: bool
    since: datetime
    last_used: datetime | None

    @property
    def kind(self) -> str:
        raise NotImplementedError

    @property
    def identifier(self) -> str:
        """What tells it from another of the same name."""
        raise NotImplementedError

    @property
    def access(self) -> str:
        return _("Read and write") if self.can_write else _("Read only")

    @property
    def caveat(self) -> str:
        """What withdrawing it will not do."""
        return ""

    def withdraw(self) -> None:
        """End its tokens, sessions and streams."""
        raise NotImplementedError
