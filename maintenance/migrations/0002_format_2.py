from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("maintenance", "0001_initial")]

    operations = [
        migrations.RenameModel("Latch", "Lock"),
        migrations.RenameModel("Standing", "JobState"),
        migrations.RenameIndex(
            "jobstate", "maintenance_jobstate_task", "maintenance_standing_task"
        ),
        migrations.RenameModel("Chore", "PeriodicStep"),
        migrations.RenameField("call", "shadowed", "has_standby"),
    ]
