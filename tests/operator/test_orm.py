"""What ORM writes promise, since they do not go through a decision."""

import pytest
from django.db import connection, connections, transaction

from maintenance.exceptions import StoreUnavailableError
from maintenance.models import Alarm
from maintenance.rules import alerting
from maintenance.rules.states import State
from maintenance.store import alerts, pruning
from tests.contract.stage import table_away


def raise_alarm(version):
    alarms = {alerts.Subject("job", "backup", ""): alerting.Alarm(frozenset({State.FAILING}))}
    return alerts.store(alerts.AlertState(0, version, {}, {}, []), alarms, [], [])


@pytest.mark.skipif(connection.vendor == "sqlite", reason="It has one writer at a time.")
def test_a_write_outlives_the_callers_rollback(stage):
    with transaction.atomic():
        assert raise_alarm(0)
        transaction.set_rollback(True)
    assert Alarm.objects.exists()


def test_each_version_of_an_alarm_has_one_winner(stage):
    assert [raise_alarm(version) for version in (0, 0, 1, 1)] == [True, False, True, False]


def test_a_lost_race_leaves_a_test_cases_transaction_usable(db):
    assert (raise_alarm(0), raise_alarm(0), Alarm.objects.count()) == (True, False, 1)


def test_a_failure_gives_the_project_its_connection_back(stage):
    projects = connections["default"]
    with table_away("maintenance_run"), pytest.raises(StoreUnavailableError):
        pruning.prune()
    assert connections["default"] is projects
