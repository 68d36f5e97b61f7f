import json
from typing import Any

from django.db import migrations


def complete_rehearsals(apps: Any, schema_editor: Any) -> None:
    calls = apps.get_model("mcp_tools", "StoredCall").objects.using(schema_editor.connection.alias)
    for key, rehearsal in list(calls.values_list("pk", "rehearsal")):
        if rehearsal:
            complete = {"mail": [], "links": [], "varying": {}, **json.loads(rehearsal)}
            calls.filter(pk=key).update(rehearsal=json.dumps(complete))


class Migration(migrations.Migration):
    dependencies = [("mcp_tools", "0010_spent_forms")]

    operations = [
        migrations.RunPython(
            complete_rehearsals, migrations.RunPython.noop, hints={"model_name": "storedcall"}
        ),
    ]
