from typing import Any

from django.db import migrations, models


class AddPostgresIndex(migrations.AddIndex):
    """One that the model does not declare, since other databases would pay for it to no use."""

    def state_forwards(self, app_label: str, state: Any) -> None:
        pass

    def database_forwards(
        self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any
    ) -> None:
        if schema_editor.connection.vendor == "postgresql":
            super().database_forwards(app_label, schema_editor, from_state, to_state)

    def database_backwards(
        self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any
    ) -> None:
        if schema_editor.connection.vendor == "postgresql":
            super().database_backwards(app_label, schema_editor, from_state, to_state)


class Migration(migrations.Migration):
    dependencies = [("mcp_tools", "0003_changes_and_stored_calls")]

    # With these, mcp_tools.calls.changes.finding need not read every call.
    operations = [
        AddPostgresIndex(
            "toolcall",
            models.Index(
                fields=["username", "token_name", "client"], name="mcp_tools_call_by_caller"
            ),
        ),
        AddPostgresIndex(
            "toolcall",
            models.Index(
                fields=["id"],
                condition=~models.Q(detail="", reference=""),
                name="mcp_tools_call_with_detail",
            ),
        ),
    ]
