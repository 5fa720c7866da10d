from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = (("maintenance", "0002_format_2"),)

    operations = (
        migrations.RemoveIndex("run", "maintenance_run_task"),
        migrations.AddIndex(
            "run",
            models.Index(
                fields=[
                    "task",
                    "ended_at",
                    "result",
                    "first",
                    "started_at",
                    "lease",
                    "job_name",
                    "shared",
                ],
                name="maintenance_run_task",
            ),
        ),
        migrations.RemoveIndex("run", "maintenance_run_lease"),
        migrations.AddIndex(
            "run",
            models.Index(
                fields=[
                    "lease",
                    "ended_at",
                    "task",
                    "started_at",
                    "waiting_since",
                    "result",
                    "shared",
                ],
                name="maintenance_run_lease",
            ),
        ),
    )
