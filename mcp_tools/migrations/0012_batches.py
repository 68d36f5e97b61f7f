from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('mcp_tools', '0011_stored_files'),
    ]

    operations = [
        migrations.AddField(
            model_name='storedcall',
            name='tools',
            field=models.TextField(blank=True, db_default='', default='', verbose_name='tools'),
        ),
        migrations.AddField(
            model_name='toolcall',
            name='tools',
            field=models.TextField(blank=True, db_default='', default='', verbose_name='tools'),
        ),
    ]
