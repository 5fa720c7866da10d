import re

from django.apps import AppConfig
from django.conf import settings
from django.core.checks import register
from django.db.models.signals import post_migrate, pre_migrate
from django.views.debug import get_default_exception_reporter_filter


class MaintenanceConfig(AppConfig):
    name = "maintenance"
    verbose_name = "Maintenance"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from . import checks
        from .beat import periodic_tasks, receivers, watching
        from .celery import discovery, publisher, worker
        from .conf import parse
        from .operations import clocks, deploys
        from .store import database, transactions
        from .sweeper import threads

        register(checks.check_project, "maintenance")
        transactions.carry_out = publisher.carry_out
        worker.connect(threads.Sweeper)
        pre_migrate.connect(deploys.refuse_to_strand_calls, sender=self)
        if periodic_tasks.installed():
            receivers.connect()
        parsed, problems = parse(getattr(settings, "MAINTENANCE", {}))
        if problems or parsed.notify:
            _hide_in_error_reports("NOTIFY")
        if problems:  # for the system check to report
            return
        post_migrate.connect(clocks.start_after_migrate, sender=self)
        database.prefer_immediate_transactions()
        watching.connect()
        if parsed.tasks:
            discovery.adopt_listed_tasks()


def _hide_in_error_reports(key: str) -> None:
    """Django's error pages and mails print every setting whose name does not sound secret."""
    report_filter = get_default_exception_reporter_filter()
    if hidden := getattr(report_filter, "hidden_settings", None):
        report_filter.hidden_settings = re.compile(f"{hidden.pattern}|^{key}$", hidden.flags)
