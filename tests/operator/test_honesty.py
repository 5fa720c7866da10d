"""Random stories of a site, with status held against a model of what each job was owed.

The model counts whole steps, plays beat itself, and knows nothing of how status is worked out.
"""

import json
from collections import Counter
from itertools import count
from math import inf
from random import Random

import pytest

pytest.importorskip("django_celery_beat")

from django_celery_beat.models import PeriodicTask

from maintenance.beat import tracking
from maintenance.status.current import read_status

from .schedule_tools import beat_sends, cron, edit, every, recreate
from .watched import go_to

pytestmark = pytest.mark.usefixtures("django_on_stage_time")

STEPS_PER_HOUR = 3
#: Steps that a schedule may be off and still carry on. Exactly an hour is never tried.
SHORT_BREAKS, LONG_BREAKS = (1, 2), (4, 7)
TIMINGS = [(kind, hours) for kind in ("interval", "crontab") for hours in (1, 2, 3)]


class Job:
    """One schedule's job: beat's count, and the runs that the job has had and missed."""

    def __init__(self, timing):
        self.timing, self.sent, self.back_at, self.failed = timing, None, None, False
        self.served(0)
        self.beat_due = self.owed = self.after(0)

    @property
    def period(self):
        return self.timing[1] * STEPS_PER_HOUR

    def after(self, step):
        return step + self.period - (step % self.period if self.timing[0] == "crontab" else 0)

    def served(self, step):
        self.served_at, self.missed, self.periods = step, inf, [self.period]
        self.owed_before_edits = inf

    def note_an_edit(self, step):
        self.owed_before_edits = min(self.owed_before_edits, self.owed)
        if self.owed <= step:
            self.missed = min(self.missed, self.owed)

    def count_anew(self, step):
        goes_on = self.sent is not None and self.timing[0] == "interval"
        self.beat_due = max(step, self.after(self.sent)) if goes_on else self.after(step)
        self.owed = self.beat_due
        self.periods.append(self.period)

    def must_be_overdue(self, step):
        put_off_too_far = step - self.served_at > 2 * max(self.periods)
        return self.back_at is None and (min(self.missed, self.owed) < step or put_off_too_far)

    def may_be_overdue(self, step):
        """Edits may put a run off by less than a period without any alarm."""
        put_off = self.owed_before_edits < inf and step > self.after(self.owed_before_edits)
        return self.must_be_overdue(step) or (self.back_at is None and put_off)


class Story:
    def __init__(self, stage, seed):
        self.stage, self.random, self.step, self.beat_is_up = stage, Random(seed), 0, True
        self.numbers, self.fails, self.rows, self.log = count(), False, {}, []
        self.tasks = {name: stage.task(name, self.body, max_wait=600) for name in ("a", "b")}
        self.jobs = {f"job{n}": Job(self.random.choice(TIMINGS)) for n in range(4)}
        self.broken, self.off_at = set(), {}
        for n, (name, job) in enumerate(self.jobs.items()):
            # The first three share a task, and two of them differ only in their tenant.
            sends = {"task": "aaab"[n], "args": json.dumps([min(n, 1)])}
            sends["headers"] = json.dumps({"tenant": n})
            self.rows[name] = PeriodicTask.objects.create(name=name, **sends, **self.timing(job))

    def body(self, _):
        if self.fails:
            raise OSError

    @staticmethod
    def timing(job):
        kind, hours = job.timing
        fields = every(hours) if kind == "interval" else cron("0", f"*/{hours}")
        return {"interval": None, "crontab": None, **fields}

    def send(self, name, **headers):
        row, self.fails = self.rows[name], name in self.broken
        headers |= json.loads(row.headers)
        self.stage.call(self.tasks[row.task], *json.loads(row.args), headers=headers)
        self.jobs[name].failed = self.fails

    def play_a_step(self):
        self.step += 1
        self.stage.pass_time(3600 / STEPS_PER_HOUR, sweep=False)
        for name, job in self.jobs.items():
            if job.back_at == self.step:
                self.bring_back(name, job)
        event = self.random.choices(list(EVENTS), EVENTS.values())[0]
        name = self.random.choice(list(self.jobs))
        if self.jobs[name].back_at is None:
            self.log.append((self.step, event.__name__, name))
            event(self, name, self.jobs[name])
        for name, job in self.jobs.items():
            if self.beat_is_up and job.back_at is None and job.beat_due <= self.step:
                self.send(name, periodic_task_name=self.rows[name].name)
                beat_sends(self.rows[name])
                job.sent, job.beat_due = self.step, job.after(self.step)
                job.owed = job.beat_due
                job.served(self.step)

    def check(self, seen):
        status = read_status()
        bad = [finding for task in status.tasks for finding in task.findings if finding.severity]
        shown = {(finding.job.name[:4], str(finding.state)) for finding in bad}
        must, may = set(), set()
        for name, job in self.jobs.items():
            must |= {(name, "failing")} if job.failed else set()
            must |= {(name, "overdue")} if job.must_be_overdue(self.step) else set()
            may |= {(name, "overdue")} if job.may_be_overdue(self.step) else set()
        assert not must - shown, f"False ok at step {self.step} of {self.log}"
        assert not shown - must - may, f"False alarm at step {self.step} of {self.log}"
        assert bool(status.severity) == bool(shown)
        seen.update([state for _, state in must] or ["healthy"])

    # Events

    def sweep(self, *_):
        tracking.reconcile()

    def toggle_beat(self, *_):
        self.beat_is_up = not self.beat_is_up or self.random.random() < 0.5

    def break_or_mend(self, name, _):
        self.broken ^= {name}

    def run_by_hand(self, name, job):
        self.send(name)
        if not job.failed:
            job.served(self.step)
            if job.beat_due <= self.step:
                job.owed = job.after(self.step)

    def save(self, name, job, *, retimed=False, **fields):
        edit(self.rows[name], **fields)
        if retimed or job.sent is None:
            job.note_an_edit(self.step)
            job.count_anew(self.step)

    def describe(self, name, job):
        self.save(name, job, description=str(next(self.numbers)))

    def rename(self, name, job):
        row = self.rows[name]
        PeriodicTask.objects.filter(pk=row.pk).update(name=f"{name}-{next(self.numbers)}")
        self.save(name, job)

    def change_arguments(self, name, job):
        self.save(name, job, args=json.dumps([10 + next(self.numbers)]))

    def retime(self, name, job):
        job.timing = self.random.choice([timing for timing in TIMINGS if timing != job.timing])
        self.save(name, job, retimed=True, **self.timing(job))

    def deploy(self, *_):
        on = {name: job for name, job in self.jobs.items() if job.back_at is None}
        for name in on:
            self.rows[name].delete()
        for name, job in on.items():
            new_name = self.random.choice([self.rows[name].name, f"{name}-{next(self.numbers)}"])
            self.rows[name] = recreate(self.rows[name], name=new_name)
            job.note_an_edit(self.step)
            job.sent = None
            job.count_anew(self.step)

    def switch_off(self, name, job):
        job.note_an_edit(self.step)
        self.off_at[name] = self.step
        job.back_at = self.step + self.random.choice(SHORT_BREAKS + LONG_BREAKS)
        if self.random.random() < 0.5:
            self.rows[name].delete()
        else:
            edit(self.rows[name], enabled=False)

    def bring_back(self, name, job):
        row, time_off = self.rows[name], self.step - self.off_at[name]
        if row.pk:
            edit(row, enabled=True)
        else:
            self.rows[name] = recreate(row)
        job.back_at = job.sent = None
        job.served_at += time_off
        job.owed_before_edits += time_off
        job.count_anew(self.step)
        if time_off in LONG_BREAKS:
            job.served(self.step)


EVENTS = {
    Story.sweep: 6,
    Story.toggle_beat: 4,
    Story.break_or_mend: 1.5,
    Story.run_by_hand: 2,
    Story.describe: 1,
    Story.rename: 1,
    Story.change_arguments: 1,
    Story.retime: 2,
    Story.deploy: 1.5,
    Story.switch_off: 1,
}


@pytest.mark.parametrize("seed", range(8))
def test_no_false_ok_and_no_false_alarm(stage, seed):
    go_to(stage, "2031-01-10T00:00:01Z")
    story, seen = Story(stage, seed), Counter()
    for _ in range(70):
        story.play_a_step()
        story.check(seen)
    # Or the story would have proved little.
    assert len(seen) >= 2
