import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('mcp_tools', '0012_batches'),
    ]

    operations = [
        migrations.AlterModelOptions(
            name='toolcall',
            options={'default_permissions': ('view',), 'permissions': [('view_call_details', "Can view the arguments and errors of other users' calls"), ('undo_call', 'Can undo a call')], 'verbose_name': 'call', 'verbose_name_plural': 'calls'},
        ),
        migrations.CreateModel(
            name='Reversal',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('by', models.ForeignKey(null=True, on_delete=django.db.models.deletion.SET_NULL, related_name='+', to='mcp_tools.toolcall')),
                ('call', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='reversals', to='mcp_tools.toolcall')),
            ],
            options={
                'default_permissions': (),
            },
        ),
    ]
