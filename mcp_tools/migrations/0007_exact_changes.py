from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("mcp_tools", "0006_sealed_calls")]

    operations = [
        migrations.AddField(
            model_name="change",
            name="is_exact",
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AddField(
            model_name="change",
            name="sealed",
            field=models.TextField(blank=True, db_default="", default=""),
        ),
    ]
