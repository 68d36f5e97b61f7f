from typing import TYPE_CHECKING, Any

from django.db import models

from mcp_tools.secrets.sealing import PREFIX, BrokenSeal, seal, unseal

if TYPE_CHECKING:
    TextField = models.TextField[str, str]
else:
    TextField = models.TextField


class SealedTextField(TextField):
    """Text that is encrypted in the database. It reads as empty once its key has gone."""

    def get_db_prep_save(self, value: Any, connection: Any) -> Any:
        is_text = isinstance(value, str) and value
        return super().get_db_prep_save(seal(value) if is_text else value, connection)

    def from_db_value(self, value: str | None, expression: Any, connection: Any) -> str | None:
        if not (value and value.startswith(PREFIX)):
            return value
        try:
            return unseal(value)
        except BrokenSeal:
            return ""
