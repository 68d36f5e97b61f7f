import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("mcp_tools", "0002_connected_apps"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="CallHistory",
            fields=[
                (
                    "call",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="history",
                        serialize=False,
                        to="mcp_tools.toolcall",
                    ),
                ),
                ("key", models.CharField(max_length=32, unique=True)),
                ("rounds", models.JSONField(default=list)),
                ("answer_by", models.DateTimeField(db_index=True, null=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="ConsoleRun",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("expires_at", models.DateTimeField(db_index=True, verbose_name="expires")),
                ("key", models.CharField(max_length=64, unique=True)),
                ("summary", models.TextField(blank=True)),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="StoredCall",
            fields=[
                (
                    "id",
                    models.CharField(
                        max_length=32, primary_key=True, serialize=False, verbose_name="call id"
                    ),
                ),
                (
                    "registry",
                    models.CharField(default="default", max_length=64, verbose_name="server"),
                ),
                ("tool", models.CharField(max_length=200, verbose_name="tool")),
                ("fingerprint", models.CharField(max_length=64)),
                ("read_only", models.BooleanField(verbose_name="read-only")),
                ("is_repeatable", models.BooleanField()),
                ("has_run", models.BooleanField(default=False)),
                ("identity", models.CharField(max_length=100)),
                ("username", models.CharField(blank=True, max_length=255, verbose_name="user")),
                ("token_name", models.CharField(blank=True, max_length=255, verbose_name="token")),
                ("client", models.CharField(blank=True, max_length=200, verbose_name="client")),
                ("masked_arguments", models.TextField()),
                ("caller", models.TextField(blank=True)),
                ("arguments", models.TextField(blank=True)),
                ("answers", models.TextField(blank=True)),
                ("questions", models.TextField(blank=True)),
                ("replies", models.TextField(blank=True)),
                ("review", models.TextField(blank=True)),
                ("rehearsal", models.TextField(blank=True)),
                (
                    "permission",
                    models.CharField(blank=True, max_length=255, verbose_name="approval needs"),
                ),
                (
                    "approver",
                    models.CharField(blank=True, max_length=255, verbose_name="decided by"),
                ),
                ("seal", models.TextField(blank=True)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("awaiting_approval", "Awaiting approval"),
                            ("queued", "Queued"),
                            ("running", "Running"),
                            ("input_required", "Waiting for an answer"),
                            ("finished", "Finished"),
                            ("rejected", "Rejected"),
                            ("failed", "Failed"),
                            ("cancelled", "Cancelled"),
                        ],
                        max_length=20,
                        verbose_name="status",
                    ),
                ),
                ("version", models.PositiveIntegerField(default=0)),
                ("crashes", models.PositiveSmallIntegerField(default=0)),
                ("message", models.TextField(blank=True, verbose_name="message")),
                ("result", models.TextField(blank=True)),
                (
                    "created_at",
                    models.DateTimeField(default=django.utils.timezone.now, verbose_name="asked"),
                ),
                (
                    "updated_at",
                    models.DateTimeField(default=django.utils.timezone.now, verbose_name="updated"),
                ),
                (
                    "expires_at",
                    models.DateTimeField(db_index=True, null=True, verbose_name="expires"),
                ),
                (
                    "user",
                    models.ForeignKey(
                        db_constraint=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
            options={
                "verbose_name": "background call",
                "verbose_name_plural": "background calls",
                "permissions": [
                    ("approve_call", "Can approve other users' calls"),
                    ("cancel_call", "Can cancel other users' calls"),
                ],
                "default_permissions": ("view",),
            },
        ),
        migrations.AddField(
            model_name="accesstoken",
            name="form_digest",
            field=models.CharField(
                blank=True, editable=False, max_length=64, null=True, unique=True
            ),
        ),
        migrations.AddField(
            model_name="toolcall",
            name="approver",
            field=models.CharField(
                blank=True, db_default="", default="", max_length=255, verbose_name="approver"
            ),
        ),
        migrations.AddField(
            model_name="toolcall",
            name="call_id",
            field=models.CharField(
                blank=True, db_default="", default="", max_length=32, verbose_name="call ID"
            ),
        ),
        migrations.AddField(
            model_name="toolsetting",
            name="approval",
            field=models.BooleanField(
                db_default=False,
                default=False,
                help_text="Each call waits until someone else approves it.",
                verbose_name="require approval",
            ),
        ),
        migrations.AddField(
            model_name="toolsetting",
            name="pinned",
            field=models.BooleanField(
                blank=True,
                help_text="Where agents search for tools, list this one all the same.",
                null=True,
                verbose_name="pinned",
            ),
        ),
        migrations.AlterField(
            model_name="toolcall",
            name="outcome",
            field=models.CharField(
                choices=[
                    ("ok", "OK"),
                    ("error", "Error"),
                    ("invalid", "Invalid"),
                    ("denied", "Denied"),
                    ("asked", "Asked"),
                    ("waiting", "Waiting"),
                    ("cancelled", "Cancelled"),
                    ("rehearsed", "Rehearsed"),
                ],
                max_length=10,
                verbose_name="outcome",
            ),
        ),
        migrations.CreateModel(
            name="Heartbeat",
            fields=[
                (
                    "call",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        serialize=False,
                        to="mcp_tools.storedcall",
                    ),
                ),
                ("sent_at", models.DateTimeField()),
                ("progress", models.TextField(blank=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Approval",
            fields=[],
            options={
                "verbose_name": "approval",
                "verbose_name_plural": "approvals",
                "proxy": True,
                "default_permissions": (),
                "indexes": [],
                "constraints": [],
            },
            bases=("mcp_tools.storedcall",),
        ),
        migrations.CreateModel(
            name="Change",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "action",
                    models.CharField(
                        choices=[
                            ("created", "Created"),
                            ("updated", "Updated"),
                            ("deleted", "Deleted"),
                            ("unlisted", "Not listed"),
                        ],
                        max_length=10,
                        verbose_name="action",
                    ),
                ),
                ("database", models.CharField(blank=True, max_length=200, verbose_name="database")),
                ("model", models.CharField(blank=True, max_length=255, verbose_name="model")),
                (
                    "object_pk",
                    models.CharField(blank=True, max_length=200, verbose_name="primary key"),
                ),
                ("name", models.CharField(blank=True, max_length=200, verbose_name="name")),
                ("keywords", models.TextField(blank=True, verbose_name="keywords")),
                ("search_text", models.CharField(blank=True, max_length=300)),
                ("fields", models.JSONField(default=list, verbose_name="fields")),
                ("count", models.PositiveBigIntegerField(null=True, verbose_name="rows")),
                (
                    "call",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="changes",
                        to="mcp_tools.toolcall",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
                "indexes": [
                    models.Index(
                        fields=["object_pk", "model", "search_text"],
                        name="mcp_tools_change_by_object",
                    )
                ],
            },
        ),
        migrations.AddIndex(
            model_name="storedcall",
            index=models.Index(fields=["status", "identity"], name="mcp_tools_stored_by_status"),
        ),
    ]
