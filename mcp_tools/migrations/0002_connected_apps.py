from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('mcp_tools', '0001_initial'),
    ]

    operations = [
        migrations.CreateModel(
            name='ConnectedApp',
            fields=[
            ],
            options={
                'verbose_name': 'connected app',
                'verbose_name_plural': 'connected apps',
                'proxy': True,
                'default_permissions': (),
                'indexes': [],
                'constraints': [],
            },
            bases=('mcp_tools.accesstoken',),
        ),
        migrations.AddField(
            model_name='session',
            name='credential',
            field=models.CharField(blank=True, db_default='', editable=False, max_length=64),
        ),
    ]
