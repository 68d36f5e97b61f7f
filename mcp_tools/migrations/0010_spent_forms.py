from datetime import timedelta
from typing import Any

from django.db import migrations, models
from django.utils import timezone


def keep_spent_forms(apps: Any, schema_editor: Any) -> None:
    """So that a tab which is restored after the upgrade is not acted on again."""
    runs, tokens, spent = (
        apps.get_model("mcp_tools", name).objects.using(schema_editor.connection.alias)
        for name in ("ConsoleRun", "AccessToken", "SpentState")
    )
    next_week = timezone.now() + timedelta(days=7)
    forms = list(runs.values_list("key", "summary", "expires_at"))
    for key, digest in tokens.exclude(form_digest=None).values_list("form_digest", "digest"):
        forms.append((key, digest, next_week))
    spent.bulk_create(
        spent.model(nonce=key[:32], outcome=outcome, expires_at=expiry)
        for key, outcome, expiry in forms
    )


class Migration(migrations.Migration):
    dependencies = [("mcp_tools", "0009_lost_replies")]

    operations = [
        migrations.AddField(
            model_name="spentstate",
            name="outcome",
            field=models.TextField(blank=True, db_default="", default=""),
        ),
        migrations.RunPython(
            keep_spent_forms, migrations.RunPython.noop, hints={"model_name": "spentstate"}
        ),
        migrations.DeleteModel(name="ConsoleRun"),
        migrations.RemoveField(model_name="accesstoken", name="form_digest"),
    ]
