from django.db import migrations


class Migration(migrations.Migration):

    dependencies = [
        ('mcp_tools', '0006_changes'),
    ]

    operations = [
        migrations.CreateModel(
            name='Approval',
            fields=[
            ],
            options={
                'verbose_name': 'approval',
                'verbose_name_plural': 'approvals',
                'proxy': True,
                'default_permissions': (),
                'indexes': [],
                'constraints': [],
            },
            bases=('mcp_tools.storedcall',),
        ),
    ]
