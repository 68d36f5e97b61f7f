from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('mcp_tools', '0013_undo'),
    ]

    operations = [
        migrations.AddField(
            model_name='storedcall',
            name='uploads',
            field=models.TextField(blank=True, db_default='', default=''),
        ),
        migrations.AddField(
            model_name='storedfile',
            name='is_used',
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AddField(
            model_name='storedfile',
            name='owner',
            field=models.CharField(blank=True, db_default='', db_index=True, default='', max_length=100),
        ),
        migrations.AddField(
            model_name='storedfile',
            name='sha256',
            field=models.CharField(blank=True, db_default='', default='', max_length=64),
        ),
    ]
