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
        return _sealed(super().get_db_prep_save(value, connection))

    def value_to_string(self, obj: models.Model) -> str:
        """For dumpdata."""
        return str(_sealed(self.value_from_object(obj)))

    def from_db_value(self, value: Any, expression: Any, connection: Any) -> Any:
        return self.to_python(value)

    def to_python(self, value: Any) -> Any:
        if not (isinstance(value, str) and value.startswith(PREFIX)):
            return value
        try:
            return unseal(value)
        except BrokenSeal:
            return ""


def _sealed(value: Any) -> Any:
    return seal(value) if isinstance(value, str) and value else value
