import contextlib
import uuid
from datetime import UTC, datetime

import pytest
from django.db import transaction

from maintenance import Defer, current_hold, hold
from maintenance.models import Cursor, JobState
from maintenance.operations import actions
from maintenance.rules.records import Scope

from .stage import state, streak

OPS = actions.operator("ops")


def counting(done, units, between=lambda unit: None):
    def body():
        held = current_hold()
        for unit in range((held.cursor or 0) + 1, units + 1):
            done.append(unit)
            between(unit)
            with contextlib.suppress(Exception):
                held.checkpoint(unit)
        return "finished"

    return body


def test_a_job_that_yields_at_every_unit_does_each_once_and_finishes(stage, outcomes):
    done, backup = [], stage.task("backup", lambda: done.append("backup"), max_wait=1)
    body = counting(done, 3, lambda _: stage.call(backup))
    result = stage.call(stage.task("sync", body, time_slice=0, autoretry_for=(Exception,)))
    assert (result.state, streak("sync").reason, streak("sync").blocked_by) == (
        "DEFERRED", "yielded", "backup",
    )  # fmt: skip
    stage.work()
    assert done == [1, "backup", 2, "backup", 3, "backup"]
    assert (result.get(), streak("sync"), Cursor.objects.count()) == ("finished", None, 0)


@pytest.mark.parametrize(
    ("options", "rival"),
    [
        ({"time_slice": 300}, {"max_wait": 1}),
        ({"time_slice": 0, "max_wait": 1}, {"max_wait": 3600}),
        ({"time_slice": 0}, {"max_wait": 1, "lease": "other"}),
    ],
    ids=["slice not used", "the waiter would not go ahead", "another lease"],
)
def test_it_does_not_step_aside_without_cause(stage, options, rival):
    backup = stage.task("backup", **rival)
    result = stage.call(
        stage.task("sync", counting([], 3, lambda _: stage.call(backup)), **options)
    )
    assert (result.state, stage.runs.count("sync")) == ("SUCCESS", 1)


def test_a_pause_parks_it_at_the_next_checkpoint_and_a_tick_merges_into_it(stage):
    done = []

    def pause_once(unit):
        if unit == 2:
            actions.pause(Scope.LEASE, "heavy", 600, OPS)

    sync = stage.task("sync", counting(done, 4, pause_once))
    first = stage.tick(sync, expires=30)
    second = stage.tick(sync)
    assert (done, state("sync"), streak("sync").reason) == ([1, 2], "paused", "paused")
    stage.pass_time(601)
    stage.work()
    assert (done, first.state, second.state) == ([1, 2, 3, 4], "SUCCESS", "REVOKED")


def test_it_resumes_with_its_arguments_as_they_were_sent(stage):
    def body(tenants):
        seen = list(tenants)
        tenants.clear()
        if current_hold().cursor is None:
            current_hold().checkpoint("half")
            raise Defer("later", retry_after=0)
        return seen

    result = stage.call(stage.task("sync", body), [1, 2])
    stage.work()
    assert result.get() == [1, 2]


def test_inside_atomic_it_never_steps_aside_and_stores_only_on_commit(stage):
    seen = []

    def body():
        held = current_hold()
        if held.cursor is not None:
            return held.cursor
        actions.pause(Scope.ALL, "", 60, OPS)
        with transaction.atomic():
            held.checkpoint("committed")
            seen.append(held.cursor)
        with contextlib.suppress(KeyError), transaction.atomic():
            held.checkpoint("rolled back")
            raise KeyError
        seen.extend([held.cursor, Cursor.objects.get().value])
        return held.checkpoint()

    result = stage.call(stage.task("sync", body))
    stage.pass_time(61)
    stage.work()
    assert (seen, result.get()) == ([None, "committed", '"committed"'], "committed")


def test_the_cursor_survives_retries_and_a_fresh_call_has_none(stage):
    seen = []

    def body():
        seen.append(current_hold().cursor)
        current_hold().checkpoint(len(seen))
        if len(seen) < 3:
            raise ConnectionError

    sync = stage.task("sync", body, autoretry_for=(ConnectionError,))
    stage.call(sync)
    stage.work()
    stage.call(sync)
    assert (seen, Cursor.objects.count()) == ([None, 1, 2, None], 0)


def test_the_cursor_survives_a_lost_run_that_is_delivered_again(stage):
    def body():
        if cursor := current_hold().cursor:
            return cursor
        current_hold().checkpoint({"page": 7})
        actions.release("heavy", current_hold().fence, OPS)
        return None

    result = stage.task("sync", body, acks_late=True).delay()
    stage.execute(stage.messages() * 2)
    assert (stage.runs, result.get()) == (["sync", "sync"], {"page": 7})


def test_it_can_checkpoint_while_iterating_over_a_query(stage):
    JobState.objects.bulk_create(JobState(id=n, task="x", lease_set="[]") for n in range(300))

    def body():
        for row in JobState.objects.order_by("id").iterator(chunk_size=1):
            current_hold().checkpoint(row.id)
            return Cursor.objects.get().value
        return None

    assert stage.call(stage.task("sync", body)).get() == '"0"'


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("cursor", [0, "é\0", uuid.uuid4(), datetime(2027, 1, 2, 3, 4, 5, 6, UTC)])
def test_usual_primary_keys_and_times_come_back_as_they_were(cursor):
    with hold("heavy") as held:
        held.checkpoint(cursor)
        assert held.cursor == cursor
