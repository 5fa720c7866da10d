from django.apps import AppConfig, apps
from django.conf import settings


class MaintenanceConfig(AppConfig):
    name = "maintenance"
    verbose_name = "Maintenance"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from . import schedules
        from .conf import parse
        from .worker import discovery, hooks

        hooks.connect()
        if apps.is_installed("django_celery_beat"):
            schedules.connect()
        # A wrong setting is for the system check to report.
        parsed, problems = parse(getattr(settings, "MAINTENANCE", {}))
        if parsed.tasks and not problems:
            discovery.adopt_listed_tasks()
