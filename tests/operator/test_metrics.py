import json
import re
import subprocess

import pytest
from django.contrib.auth.models import Permission, User
from django.db import connection
from django.urls import path
from prometheus_client.parser import text_string_to_metric_families

from maintenance import hold, metrics
from maintenance.metrics import MetricsView
from tests.contract.stage import table_away
from tests.harness.environment import REPOSITORY

from .watched import SECRET

RULES = REPOSITORY / "docs" / "prometheus-rules.yml"
BEARER = {"Authorization": f"Bearer {SECRET}"}

urlpatterns = [
    path("token", MetricsView.as_view(token=SECRET)),
    path("permission", MetricsView.as_view(permission="maintenance.view_task")),
    path("neither", MetricsView.as_view()),
    path("blank", MetricsView.as_view(token="", permission="")),
]
pytestmark = [pytest.mark.urls(__name__), pytest.mark.usefixtures("stage")]


def scrape(client):
    response = client.get("/token", headers=BEARER)
    assert response.status_code == 200
    return {
        (sample.name.removeprefix("maintenance_"), *dict(sample.labels).values()): sample.value
        for gauge in text_string_to_metric_families(response.text)
        for sample in gauge.samples
    }


@pytest.fixture
def starving(stage):
    stage.call(stage.task('odd "name"\n\\', lease="light"))
    stage.start(stage.task("sync"))
    stage.call(stage.task("backup", max_wait=600), SECRET)
    stage.pass_time(1000)


@pytest.mark.parametrize("url", ["/token", "/permission", "/neither", "/blank"])
@pytest.mark.parametrize("header", ["", "Bearer ", "Bearer None", "Bearer ü", f"Basic {SECRET}"])
def test_it_is_closed_without_the_token(client, url, header):
    response = client.get(url, {"token": SECRET}, headers={"Authorization": header})
    assert (response.status_code, response.text) == (403, "Forbidden\n")


def test_a_permission_opens_only_the_view_that_names_it(client):
    user = User.objects.create_user("viewer", is_staff=True)
    client.force_login(user)
    assert client.get("/permission").status_code == 403
    user.user_permissions.add(Permission.objects.get(codename="view_task"))
    codes = [client.get(url).status_code for url in ("/permission", "/token", "/neither")]
    assert codes == [200, 403, 403]


def test_the_token_needs_no_login_and_the_answer_is_not_cached(client, settings):
    login_required = "django.contrib.auth.middleware.LoginRequiredMiddleware"
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, login_required]
    response = client.get("/token", headers=BEARER)
    assert response.status_code == 200
    assert "no-store" in response["Cache-Control"]


def test_it_shows_the_status(client, starving):
    seen = scrape(client)
    expected = {
        ("status_readable",): 1,
        ("severity",): 2,
        ("tasks", "starved"): 1,
        ("tasks", "overdue"): 0,
        ("task_state", "starved", "backup"): 1,
        ("task_severity", "backup"): 2,
        ("task_severity", 'odd "name"\n\\'): 0,
        ("task_wait_seconds", "backup"): pytest.approx(1000, abs=60),
        ("task_max_wait_seconds", "backup"): 600,
        ("task_waiting_calls", "backup"): 1,
        ("task_streak_deferrals", "backup"): 1,
        ("task_last_success_timestamp_seconds", "backup"): None,
        ("lease_slots", "heavy"): 1,
        ("lease_holders", "heavy"): 1,
        ("lease_hold_seconds", "heavy"): pytest.approx(1000, abs=60),
        ("lease_waiting_calls", "heavy"): 1,
    }
    assert {key: seen.get(key) for key in expected} == expected
    assert SECRET not in repr(seen)


def test_names_made_from_arguments_are_no_labels(client, stage):
    task = stage.task("sync", lambda tenant: None, lease="tenant-{tenant}")
    with hold([f"tenant-{n}" for n in range(5)], name="deploy"):
        for tenant in range(5):
            stage.call(task, tenant)
        seen = scrape(client)
    assert "tenant-" not in repr(seen)
    assert seen["lease_holders", "(other)"] == seen["lease_waiting_calls", "(other)"] == 5


def test_only_the_worst_hold_names_are_listed(client, monkeypatch):
    monkeypatch.setattr(metrics, "_MOST_HOLD_NAMES", 2)
    for number in range(5):
        with hold("heavy", name=f"deploy-{number}"):
            pass
    with pytest.raises(ZeroDivisionError), hold("heavy", name="last"):
        _ = 1 / 0
    seen = scrape(client)
    assert [key[1] for key in seen if key[0] == "task_severity"] == ["last", "deploy-0"]
    assert seen["tasks", "ok"] == 5


def test_an_unreadable_database_is_never_healthy(client, stage, monkeypatch):
    stage.call(stage.task("backup"))
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    with table_away("maintenance_task"):
        seen = scrape(client)
    assert seen.pop(("status_readable",)) == 0
    assert {key: value for key, value in seen.items() if value or key[0] != "tasks"} == {
        ("severity",): 3,
        ("tasks", "unknown"): 1,
        ("task_state", "unknown", "backup"): 1,
        ("task_severity", "backup"): 3,
    }


def test_the_example_rules_and_the_manual_match_the_metrics(client, starving):
    served = set(re.findall(r"# TYPE (\w+)", client.get("/token", headers=BEARER).text))
    assert set(re.findall(r"maintenance_\w+", RULES.read_text())) <= served
    manual = RULES.with_name("monitoring.md").read_text()
    assert set(re.findall(r"`(maintenance_\w+)`", manual)) == served


def promtool(*arguments, stdin=None):
    done = subprocess.run(
        ["promtool", *arguments], input=stdin, capture_output=True, text=True, check=False
    )
    return done.returncode, (done.stdout + done.stderr if done.returncode else "")


@pytest.mark.promtool
def test_promtool_accepts_the_metrics_and_the_rules(client, starving):
    assert promtool("check", "metrics", stdin=client.get("/token", headers=BEARER).text) == (0, "")
    assert promtool("check", "rules", RULES) == (0, "")


@pytest.mark.promtool
def test_the_rules_fire_for_a_bad_task_and_once_for_a_lost_database(tmp_path):
    def case(readable, severity, firing):
        labels = 'job="maintenance",instance="web"'
        return {
            "interval": "1m",
            "input_series": [
                {"series": f"maintenance_status_readable{{{labels}}}", "values": f"{readable}x9"},
                {
                    "series": f'maintenance_task_severity{{{labels},task="backup"}}',
                    "values": f"{severity}x9",
                },
            ],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "8m",
                    "exp_samples": [
                        {"labels": f'{{alertname="Maintenance{name}"}}', "value": 1}
                        for name in firing
                    ],
                }
            ],
        }

    cases = [
        case(1, 0, []),
        case(1, 1, ["TaskWarning"]),
        case(1, 2, ["TaskCritical"]),
        case(0, 3, ["StatusMissing"]),
    ]
    (tmp_path / "cases.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": cases}))
    assert promtool("test", "rules", tmp_path / "cases.yml") == (0, "")
