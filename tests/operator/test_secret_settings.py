from django.apps import apps
from django.views.debug import ExceptionReporter

from maintenance.conf import config


def test_an_error_report_does_not_show_notify_urls(settings):
    url = "json://user:" + "hunter2" + "@127.0.0.1/"
    settings.MAINTENANCE = {"NOTIFY": ["admins", url]}
    apps.get_app_config("maintenance").ready()

    reporter = ExceptionReporter(None, None, None, None)
    for report in (reporter.get_traceback_text(), reporter.get_traceback_html()):
        assert "NOTIFY" in report
        assert "hunter2" not in report
    assert config().notify == ("admins", url)
