import mcp_tools.tenants
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("mcp_tools", "0007_exact_changes"),
    ]

    operations = [
        migrations.CreateModel(
            name="RateCount",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("expires_at", models.DateTimeField(db_index=True, verbose_name="expires")),
                ("key", models.CharField(max_length=64, unique=True)),
                ("count", models.PositiveIntegerField(default=1)),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="storedcall",
            name="tenant",
            field=models.CharField(
                blank=True,
                db_default="",
                default=mcp_tools.tenants.current,
                max_length=63,
                verbose_name="tenant",
            ),
        ),
        migrations.AddField(
            model_name="toolcall",
            name="tenant",
            field=models.CharField(
                blank=True,
                db_default="",
                default=mcp_tools.tenants.current,
                max_length=63,
                verbose_name="tenant",
            ),
        ),
    ]
