from django.apps import AppConfig
from django.conf import settings
from django.core.checks import register
from django.db.models.signals import post_migrate


class MaintenanceConfig(AppConfig):
    name = "maintenance"
    verbose_name = "Maintenance"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from . import checks
        from .beat import periodic_tasks, receivers
        from .celery import discovery
        from .conf import hide_notify_urls, parse
        from .store import database
        from .sweeper import clocks, hooks

        register(checks.check_project, "maintenance")
        hooks.connect()
        if periodic_tasks.installed():
            receivers.connect()
        # A wrong setting is for the system check to report.
        setting = getattr(settings, "MAINTENANCE", {})
        parsed, problems = parse(setting)
        hide_notify_urls(setting, parsed)
        if problems:
            return
        post_migrate.connect(clocks.start_after_migrate, sender=self)
        database.prefer_immediate_transactions()
        if parsed.tasks:
            discovery.adopt_listed_tasks()
