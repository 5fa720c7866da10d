"""A project's own tests: in a test case's transaction, with no broker."""

import contextlib

import pytest
from celery import Celery
from django.contrib.auth.models import Group
from django.db import transaction
from django.test import TestCase

from maintenance import Deferred, LeasedTask, current_hold
from maintenance.models import Call, Deferral, Run
from maintenance.testing import busy, captured_deferrals, run_yielding

app = Celery("users-tests", set_as_current=False, fixups=[], broker="memory://")
app.close()  # keeps its tasks out of other tests' status
guarded = {"base": LeasedTask, "lease": "heavy", "shared": False}


@app.task(name="backup", **guarded)
def backup():
    return Group.objects.create(name="made by the task").name


@app.task(name="rename", **guarded)
def rename(suffix):
    hold = current_hold()
    for group in Group.objects.filter(pk__gt=hold.cursor or 0).order_by("pk"):
        with transaction.atomic():
            group.name += suffix
            group.save()
            hold.checkpoint(group.pk)
        with contextlib.suppress(KeyError), transaction.atomic():
            hold.checkpoint(10**6)
            raise KeyError
        hold.checkpoint()
    return "renamed"


@app.task(name="forgetful", **guarded)
def forgetful():
    for unit in range(3):
        current_hold().checkpoint(unit)


class OrdinaryTestCase(TestCase):
    def test_1_a_guarded_task_just_runs_and_adds_no_queries(self):
        with self.assertNumQueries(1):
            assert backup() == "made by the task"
        assert Run.objects.count() == 1

    def test_2_it_left_no_rows(self):
        assert [model.objects.count() for model in (Run, Call, Deferral)] == [0, 0, 0]

    def test_an_eager_delay_inside_atomic_works_as_a_real_one_would(self):
        app.conf.task_always_eager = True
        self.addCleanup(setattr, app.conf, "task_always_eager", False)
        with transaction.atomic():
            assert backup.delay().get() == "made by the task"

    def test_the_tests_own_atomic_block_still_counts(self):
        with transaction.atomic(), pytest.raises(RuntimeError, match="inside atomic"):
            backup()


@pytest.mark.parametrize("database", ["db", "transactional_db"])
class TestHelpers:
    @pytest.fixture(autouse=True)
    def _database(self, request, database):
        request.getfixturevalue(database)

    def test_busy_defers_until_the_block_ends(self, settings):
        settings.MAINTENANCE = {"SLOTS": {"heavy": 2}}
        with busy("heavy", by="sync"), captured_deferrals() as deferrals, pytest.raises(Deferred):
            backup.apply().get()
        assert [(d.task_name, d.blocked_by) for d in deferrals] == [("backup", "sync")]
        assert backup.apply().get() == "made by the task"

    def test_a_job_resumes_after_a_yield_at_every_checkpoint(self):
        groups = [Group.objects.create(name=name) for name in "abc"]
        assert run_yielding(rename, "!") == ("renamed", [group.pk for group in groups])
        assert sorted(Group.objects.values_list("name", flat=True)) == ["a!", "b!", "c!"]

    def test_a_job_that_ignores_its_cursor_is_caught(self):
        with pytest.raises(AssertionError, match="would never finish"):
            run_yielding(forgetful)
