from importlib import import_module

from django.db import migrations, models

AddPostgresIndex = import_module("mcp_tools.migrations.0004_search_indexes").AddPostgresIndex


class Migration(migrations.Migration):
    dependencies = [("mcp_tools", "0004_search_indexes")]

    # So that a search can list each column's values, and not every combination of them.
    operations = [
        AddPostgresIndex(
            "toolcall", models.Index(fields=["token_name"], name="mcp_tools_call_by_token_name")
        ),
        AddPostgresIndex(
            "toolcall", models.Index(fields=["client"], name="mcp_tools_call_by_client")
        ),
    ]
