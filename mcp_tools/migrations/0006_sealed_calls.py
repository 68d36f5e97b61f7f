from typing import Any

import mcp_tools.models.fields
from django.db import migrations


SEALED = ["caller", "arguments", "answers", "questions", "replies", "review", "rehearsal", "result"]


def seal_calls(apps: Any, schema_editor: Any) -> None:
    """Saving a call seals it. Its fingerprint was of the tool's source, and so is now unknown."""
    calls = apps.get_model("mcp_tools", "StoredCall").objects.using(schema_editor.connection.alias)
    for key in list(calls.values_list("pk", flat=True)):
        call = calls.filter(pk=key)
        call.update(fingerprint="", **call.values(*SEALED).get())


class Migration(migrations.Migration):

    dependencies = [
        ('mcp_tools', '0005_caller_indexes'),
    ]

    operations = [
        migrations.AlterModelOptions(
            name='toolcall',
            options={'default_permissions': ('view',), 'permissions': [('view_call_details', "Can view the arguments and errors of other users' calls")], 'verbose_name': 'call', 'verbose_name_plural': 'calls'},
        ),
        migrations.AddField(
            model_name='storedcall',
            name='expected',
            field=mcp_tools.models.fields.SealedTextField(blank=True, db_default='', default=''),
        ),
        migrations.AlterField(
            model_name='storedcall',
            name='answers',
            field=mcp_tools.models.fields.SealedTextField(blank=True),
        ),
        migrations.AlterField(
            model_name='storedcall',
            name='arguments',
            field=mcp_tools.models.fields.SealedTextField(blank=True),
        ),
        migrations.AlterField(
            model_name='storedcall',
            name='caller',
            field=mcp_tools.models.fields.SealedTextField(blank=True),
        ),
        migrations.AlterField(
            model_name='storedcall',
            name='questions',
            field=mcp_tools.models.fields.SealedTextField(blank=True),
        ),
        migrations.AlterField(
            model_name='storedcall',
            name='rehearsal',
            field=mcp_tools.models.fields.SealedTextField(blank=True),
        ),
        migrations.AlterField(
            model_name='storedcall',
            name='replies',
            field=mcp_tools.models.fields.SealedTextField(blank=True),
        ),
        migrations.AlterField(
            model_name='storedcall',
            name='result',
            field=mcp_tools.models.fields.SealedTextField(blank=True),
        ),
        migrations.AlterField(
            model_name='storedcall',
            name='review',
            field=mcp_tools.models.fields.SealedTextField(blank=True),
        ),
        migrations.RunPython(seal_calls, migrations.RunPython.noop, hints={"model_name": "storedcall"}),
    ]
