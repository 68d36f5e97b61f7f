import mcp_tools.models.fields
import mcp_tools.tenants
from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('mcp_tools', '0010_spent_forms'),
    ]

    operations = [
        migrations.CreateModel(
            name='StoredFile',
            fields=[
                ('tenant', models.CharField(blank=True, db_default='', default=mcp_tools.tenants.current, max_length=63, verbose_name='tenant')),
                ('id', models.CharField(max_length=64, primary_key=True, serialize=False)),
                ('path', models.TextField()),
                ('is_local', models.BooleanField(default=False)),
                ('name', mcp_tools.models.fields.SealedTextField()),
                ('media_type', models.TextField()),
                ('size', models.PositiveBigIntegerField()),
                ('grant', mcp_tools.models.fields.SealedTextField(blank=True)),
                ('expires_at', models.DateTimeField(db_index=True)),
            ],
            options={
                'default_permissions': (),
            },
        ),
    ]
