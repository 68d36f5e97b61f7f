from django.db import migrations, models

import mcp_tools.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("mcp_tools", "0008_tenants_and_rate_counts"),
    ]

    operations = [
        migrations.CreateModel(
            name="LostReply",
            fields=[
                ("expires_at", models.DateTimeField(db_index=True, verbose_name="expires")),
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("credential", models.CharField(db_index=True, max_length=64)),
                ("digest", models.CharField(max_length=64)),
                ("is_running", models.BooleanField(default=True)),
                ("reply", mcp_tools.models.fields.SealedTextField(blank=True)),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
            },
        ),
    ]
