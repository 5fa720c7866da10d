from django.db import migrations


class Migration(migrations.Migration):
    dependencies = (("maintenance", "0002_format_2"),)

    operations = (
        migrations.AlterModelOptions(
            "unguardedtask", {"default_permissions": (), "verbose_name": "unguarded schedule"}
        ),
    )
