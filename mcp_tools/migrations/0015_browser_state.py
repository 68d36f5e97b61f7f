import mcp_tools.models.fields
from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('mcp_tools', '0014_uploads'),
    ]

    operations = [
        migrations.CreateModel(
            name='BrowserState',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('expires_at', models.DateTimeField(db_index=True, verbose_name='expires')),
                ('key', models.CharField(max_length=64, unique=True)),
                ('data', mcp_tools.models.fields.SealedTextField()),
            ],
            options={
                'abstract': False,
                'default_permissions': (),
            },
        ),
    ]
