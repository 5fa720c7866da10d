"""An operator's changes. Each is recorded in the transaction that makes it."""

from typing import NamedTuple

from maintenance.rules import endings, streaks
from maintenance.rules.limits import storable
from maintenance.rules.records import RELEASED, Call, Pause, Scope, Stage, StreakEnd
from maintenance.rules.settling import lose

from . import lines
from .deciding import Decided, Desk, decide
from .reading import WAITING_STAGES
from .rows import STANDING_COLUMNS, standing_from
from .session import Session


class Operator(NamedTuple):
    actor: str
    reason: str


def note(
    session: Session, by: Operator, verb: str, scope: Scope, name: str, detail: str = ""
) -> None:
    row = {"done_at": session.now(), "verb": verb, "scope": str(scope), "name": name}
    who = {"detail": detail, "actor": storable(by.actor), "reason": by.reason}
    session.insert("maintenance_action", [{**row, **who}])


def record(by: Operator, verb: str, scope: Scope, name: str, detail: str = "") -> None:
    def work(session: Session) -> None:
        note(session, by, verb, scope, name, detail)
        session.flush()

    lines.main.run(work)


def pause(scope: Scope, name: str, seconds: float, by: Operator, detail: str) -> Decided[Pause]:
    """Takes the place of a pause of the same thing, so its end can be moved either way."""

    def work(desk: Desk) -> Pause:
        now = desk.board.now
        new = Pause(str(scope), name, now, now + seconds, by.reason, storable(by.actor))
        _end_pauses(desk, scope, name)
        desk.session.insert("maintenance_pause", [new._asdict()])
        note(desk.session, by, "pause", scope, name, detail)
        return new

    return decide(work)


def resume(scope: Scope, name: str, by: Operator) -> Decided[bool]:
    def work(desk: Desk) -> bool:
        if not any((pause.scope, pause.name) == (scope, name) for pause in desk.board.pauses):
            return False
        _end_pauses(desk, scope, name)
        note(desk.session, by, "resume", scope, name)
        return True

    return decide(work)


def release(lease: str, fence: int, by: Operator) -> Decided[Call | None]:
    """End the hold with this fence. The value is None if the lease has no such holder any more."""

    def work(desk: Desk) -> Call | None:
        for call in desk.board.claims(lease):
            if call.stage == Stage.RUNNING and call.turn == fence:
                held = desk.board.stored_calls[call.id]
                lose(desk.board, call, RELEASED)
                detail = f"hold {fence} of {call.task} on {call.host}"
                note(desk.session, by, "release", Scope.LEASE, lease, detail)
                return held
        return None

    return decide(work)


def waiting_calls(task: str) -> list[str]:
    sql = (
        "SELECT id FROM maintenance_call WHERE task = %s "
        f"AND stage IN ({WAITING_STAGES}, '{Stage.SHADOW}') ORDER BY turn DESC"
    )
    return [call_id for (call_id,) in lines.main.run(lambda session: session.select(sql, task))]


def forget(task: str, by: Operator, detail: str) -> Decided[None]:
    """Remove what is known of a task, its history aside. A live hold is left to end by itself."""

    def work(desk: Desk) -> None:
        board = desk.board
        calls = board.adopt(desk.reader.where("c.task = %s AND c.stage <> 'dropped'", task))
        for call in calls:
            if call.hold_expired(board.now):
                call.rerun = False
                lose(board, call, "expired")
        endings.cancel(
            board, [call for call in calls if call.id in board.calls], StreakEnd.FORGOTTEN
        )
        if streak := board.streak(task):
            streaks.end(board, streak, StreakEnd.FORGOTTEN)
        board.clear_standings(task)
        desk.session.delete("maintenance_task", "name", [task])
        desk.session.delete("maintenance_schedule", "task", [task])
        note(desk.session, by, "forget", Scope.TASK, task, detail)

    return decide(work)


def forget_lease(task: str, lease: str, by: Operator) -> Decided[int]:
    """Clear what is on record against the task's lease sets with this lease. No call is dropped."""

    def work(desk: Desk) -> int:
        board = desk.board
        sql = f"SELECT {STANDING_COLUMNS} FROM maintenance_standing WHERE task = %s"
        standings = map(standing_from, desk.session.select(sql, task))
        cleared = {standing.lease_set for standing in standings if lease in standing.lease_set}
        board.standings.update(dict.fromkeys((task, lease_set) for lease_set in cleared))
        for place in board.adopt(
            desk.reader.where(f"c.task = %s AND c.stage = '{Stage.EXPIRED}'", task)
        ):
            if lease in place.lease_set:
                board.remove(place)
                cleared.add(place.lease_set)
        if cleared:
            streaks.close(board, task, StreakEnd.FORGOTTEN)
            note(desk.session, by, "forget", Scope.TASK, task, f"only on lease {lease}")
        return len(cleared)

    return decide(work)


def _end_pauses(desk: Desk, scope: Scope, name: str) -> None:
    now = desk.board.now
    desk.session.write(
        "UPDATE maintenance_pause SET ends_at = %s WHERE scope = %s AND name = %s AND ends_at > %s",
        *(now, str(scope), name, now),
    )
    # Who is eligible has changed, so every queue is due another look.
    queued = f"stage IN ('{Stage.READY}', '{Stage.GRANTED}')"
    desk.session.write(f"UPDATE maintenance_call SET due_at = %s WHERE {queued}", now)
