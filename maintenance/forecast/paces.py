"""How long calls take, from how long their jobs' recent calls took."""

from collections import defaultdict
from collections.abc import Collection
from statistics import fmean

from maintenance.rules.calls import Call
from maintenance.rules.options import Options
from maintenance.rules.records import Result
from maintenance.rules.stages import Stage
from maintenance.rules.window import window_from
from maintenance.store import recent_runs
from maintenance.store.recent_runs import EarlierHold, LastHold

from .scenario import Doubt, Pace, job_label

#: A run that has taken this many times its job's longest tells that history no longer applies.
_OUTLASTED = 2
#: Reading a yield costs about as much as searching past this many runs.
_RUNS_PER_YIELD = 4


class History:
    """The recent calls of the jobs that these calls belong to."""

    def __init__(self, calls: Collection[Call], depth: int) -> None:
        self._options = {call.job.id: call.options for call in calls}
        jobs = defaultdict[str, set[str]](set)
        for call in calls:
            jobs[call.task].add(call.job.id)
        self._ended = {job: _telling(own) for job, own in recent_runs.ended(jobs, depth).items()}
        resumed = [last.call_id for own in self._ended.values() for last in own if last.waited]
        self._earlier = defaultdict[tuple[str, float], list[EarlierHold]](list)
        resumed += [call.id for call in calls if call.yielded]
        holds = recent_runs.earlier_holds(resumed, limit := depth // _RUNS_PER_YIELD)
        #: Some calls may have worked for longer than was read.
        self.is_cut = len(holds) == limit
        for hold in holds:
            self._earlier[hold.call_id, hold.arrived_at].append(hold)

    def paces(self) -> dict[str, Pace]:
        return {job: self._pace(job) for job in self._ended}

    def succeeded_at(self, job: str) -> float | None:
        """When its latest call that succeeded had arrived."""
        latest = self._ended[job][0] if job in self._ended else None
        return latest.arrived_at if latest and latest.result == Result.SUCCEEDED else None

    def work_left(self, call: Call, now: float) -> float | Doubt | None:
        """For a call that has begun. None if nothing is known of it or of its job."""
        running = call.stage == Stage.RUNNING
        # The rate of a call that has stepped aside includes the time that it was parked.
        end = call.progress.expected_end if call.progress and not call.yielded else None
        if running and end and end > now:
            return end - now
        if call.job.id not in self._ended:
            return None
        done = self._held(call.id, call.arrived_at) + (now - call.hold.started_at if running else 0)
        works = self._works(call.job.id)
        if longer := [work for work in works if work > done]:
            return fmean(longer) - done
        if done > _OUTLASTED * max(works):
            return Doubt(now, f"{job_label(call)} has run far longer than it usually does")
        return 0

    def _held(self, call_id: str, arrived_at: float) -> float:
        return sum(hold.seconds for hold in self._earlier.get((call_id, arrived_at), ()))

    def _works(self, job: str) -> list[float]:
        return [c.seconds + self._held(c.call_id, c.arrived_at) for c in self._ended[job]]

    def _pace(self, job: str) -> Pace:
        options, ended, work = self._options[job], self._ended[job], fmean(self._works(job))
        yields = [
            hold
            for last in ended
            for hold in self._earlier.get((last.call_id, last.arrived_at), ())
            if hold.result == Result.YIELDED
        ]
        if yields:
            return Pace(work, _yields_after(yields, options))
        window = window_from(options.window)
        return Pace(work, None, any(window and not window.is_open(c.ended_at) for c in ended))


def _yields_after(yields: list[EarlierHold], options: Options) -> float:
    """Checkpoints leave no record, but how long each yield took to come does."""
    window = window_from(options.window) if options.stay_in_window else None
    delays, at_most = [], []
    for hold in yields:
        past_slice = hold.seconds - options.time_slice
        if window and not window.is_open(hold.ended_at):
            delays.append(max(0, hold.ended_at - window.next_change(hold.ended_at - hold.seconds)))
        elif hold.rival_waited and past_slice >= 0:
            delays.append(min(past_slice, hold.rival_waited))
        else:  # its cause, such as a pause or a shutdown, came at a time that is not on record
            at_most.append(past_slice if past_slice >= 0 else hold.seconds)
    return fmean(delays) if delays else min(at_most)


def _telling(calls: list[LastHold]) -> list[LastHold]:
    """A failure usually comes early, so failures count only for a job that has nothing else."""
    return [call for call in calls if call.result == Result.SUCCEEDED] or calls
