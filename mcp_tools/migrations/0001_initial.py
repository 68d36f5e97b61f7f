import django.core.validators
import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name='Cancellation',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('expires_at', models.DateTimeField(db_index=True, verbose_name='expires')),
                ('key', models.CharField(db_index=True, max_length=64)),
                ('sent_at', models.FloatField()),
            ],
            options={
                'abstract': False,
                'default_permissions': (),
            },
        ),
        migrations.CreateModel(
            name='Event',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('expires_at', models.DateTimeField(db_index=True, verbose_name='expires')),
                ('topic', models.CharField(max_length=100)),
                ('payload', models.TextField()),
            ],
            options={
                'abstract': False,
                'default_permissions': (),
            },
        ),
        migrations.CreateModel(
            name='PushedQuestion',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('expires_at', models.DateTimeField(db_index=True, verbose_name='expires')),
                ('key', models.CharField(max_length=64, unique=True)),
                ('reply', models.TextField(blank=True)),
            ],
            options={
                'abstract': False,
                'default_permissions': (),
            },
        ),
        migrations.CreateModel(
            name='SpentState',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('expires_at', models.DateTimeField(db_index=True, verbose_name='expires')),
                ('nonce', models.CharField(max_length=32, unique=True)),
            ],
            options={
                'abstract': False,
                'default_permissions': (),
            },
        ),
        migrations.CreateModel(
            name='AccessToken',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('name', models.CharField(help_text='Where it will be used.', max_length=100, verbose_name='name')),
                ('digest', models.CharField(editable=False, max_length=64, unique=True)),
                ('preview', models.CharField(editable=False, max_length=10, verbose_name='starts with')),
                ('read_only', models.BooleanField(default=False, help_text='Allow only tools that change nothing.', verbose_name='read-only')),
                ('tools', models.JSONField(blank=True, default=list, verbose_name='only these tools')),
                ('created_at', models.DateTimeField(default=django.utils.timezone.now, editable=False, verbose_name='created')),
                ('expires_at', models.DateTimeField(blank=True, null=True, verbose_name='expires')),
                ('revoked_at', models.DateTimeField(editable=False, null=True, verbose_name='revoked')),
                ('last_used_at', models.DateTimeField(editable=False, null=True, verbose_name='last used')),
                ('user', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='mcp_tokens', to=settings.AUTH_USER_MODEL, verbose_name='user')),
            ],
            options={
                'verbose_name': 'token',
                'verbose_name_plural': 'tokens',
            },
        ),
        migrations.CreateModel(
            name='Session',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('expires_at', models.DateTimeField(db_index=True, verbose_name='expires')),
                ('digest', models.CharField(editable=False, max_length=64, unique=True)),
                ('registry', models.CharField(max_length=64, verbose_name='server')),
                ('revision', models.CharField(max_length=10, verbose_name='revision')),
                ('client_name', models.CharField(blank=True, max_length=200, verbose_name='client')),
                ('client_version', models.CharField(blank=True, max_length=50, verbose_name='client version')),
                ('capabilities', models.JSONField(default=dict, verbose_name='capabilities')),
                ('log_level', models.CharField(default='info', max_length=10, verbose_name='log level')),
                ('created_at', models.DateTimeField(default=django.utils.timezone.now, verbose_name='opened')),
                ('last_seen_at', models.DateTimeField(db_index=True, default=django.utils.timezone.now, verbose_name='last seen')),
                ('user', models.ForeignKey(null=True, on_delete=django.db.models.deletion.CASCADE, related_name='mcp_sessions', to=settings.AUTH_USER_MODEL, verbose_name='user')),
            ],
            options={
                'verbose_name': 'session',
                'verbose_name_plural': 'sessions',
                'default_permissions': ('delete', 'view'),
            },
        ),
        migrations.CreateModel(
            name='Subscription',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('uri', models.TextField()),
                ('session', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='subscriptions', to='mcp_tools.session')),
            ],
            options={
                'default_permissions': (),
            },
        ),
        migrations.CreateModel(
            name='ToolCall',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('started_at', models.DateTimeField(db_index=True, default=django.utils.timezone.now, verbose_name='when')),
                ('registry', models.CharField(default='default', max_length=64, verbose_name='server')),
                ('tool', models.CharField(max_length=200, verbose_name='tool')),
                ('username', models.CharField(blank=True, max_length=255, verbose_name='user')),
                ('token_name', models.CharField(blank=True, max_length=255, verbose_name='token')),
                ('client', models.CharField(blank=True, max_length=200, verbose_name='client')),
                ('revision', models.CharField(max_length=10, verbose_name='revision')),
                ('arguments', models.JSONField(default=dict, verbose_name='arguments')),
                ('outcome', models.CharField(choices=[('ok', 'OK'), ('error', 'Error'), ('invalid', 'Invalid'), ('denied', 'Denied'), ('asked', 'Asked'), ('cancelled', 'Cancelled')], max_length=10, verbose_name='outcome')),
                ('detail', models.TextField(blank=True, verbose_name='detail')),
                ('reference', models.CharField(blank=True, max_length=12, verbose_name='error reference')),
                ('duration_ms', models.FloatField(default=0, verbose_name='duration (ms)')),
                ('result_size', models.PositiveBigIntegerField(default=0, verbose_name='result size (bytes)')),
                ('token', models.ForeignKey(db_constraint=False, null=True, on_delete=django.db.models.deletion.SET_NULL, related_name='+', to='mcp_tools.accesstoken')),
                ('user', models.ForeignKey(db_constraint=False, null=True, on_delete=django.db.models.deletion.SET_NULL, related_name='+', to=settings.AUTH_USER_MODEL)),
            ],
            options={
                'verbose_name': 'call',
                'verbose_name_plural': 'calls',
                'default_permissions': ('view',),
            },
        ),
        migrations.CreateModel(
            name='Overview',
            fields=[
            ],
            options={
                'verbose_name': 'overview',
                'verbose_name_plural': 'overview',
                'proxy': True,
                'default_permissions': (),
                'indexes': [],
                'constraints': [],
            },
            bases=('mcp_tools.toolcall',),
        ),
        migrations.CreateModel(
            name='ToolSetting',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('registry', models.CharField(default='default', max_length=64, verbose_name='server')),
                ('name', models.CharField(max_length=200, verbose_name='name')),
                ('enabled', models.BooleanField(blank=True, null=True, verbose_name='enabled')),
                ('read_only', models.BooleanField(blank=True, null=True, verbose_name='read-only')),
                ('destructive', models.BooleanField(blank=True, null=True, verbose_name='destructive')),
                ('idempotent', models.BooleanField(blank=True, null=True, verbose_name='idempotent')),
                ('open_world', models.BooleanField(blank=True, null=True, verbose_name='open world')),
                ('title', models.CharField(blank=True, help_text='What people see in their client.', max_length=200, verbose_name='title')),
                ('guidance', models.TextField(blank=True, help_text='Added to the description that the model reads.', verbose_name='guidance')),
                ('confirm', models.BooleanField(default=False, help_text='Ask the user before each call. Clients that cannot ask cannot use the tool.', verbose_name='require confirmation')),
                ('throttle', models.CharField(blank=True, help_text='For each user, such as 10/min or 500/day.', max_length=20, validators=[django.core.validators.RegexValidator('^[1-9][0-9]{0,8}/(s|sec|second|m|min|minute|h|hour|d|day)$', 'Enter a rate such as 10/min or 500/day.')], verbose_name='rate limit')),
            ],
            options={
                'verbose_name': 'tool',
                'verbose_name_plural': 'tools',
                'ordering': ['name', 'registry'],
                'permissions': [('try_tool', 'Can try tools in the admin')],
                'default_permissions': ('change', 'delete', 'view'),
                'constraints': [models.UniqueConstraint(fields=('registry', 'name'), name='mcp_tools_one_setting')],
            },
        ),
        migrations.AddIndex(
            model_name='toolcall',
            index=models.Index(fields=['tool', 'started_at'], name='mcp_tools_call_by_tool'),
        ),
    ]
