"""Makes an operator's change at most once, only if its premise holds, and puts it on record."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from maintenance.exceptions import OperationError, StoreUnavailableError
from maintenance.rules.limits import storable
from maintenance.rules.records import Scope

from . import database
from .locks import Reach
from .session import Session
from .transactions import Transaction, decide

T = TypeVar("T")


class Confirmation(NamedTuple):
    """What a submitted form vouches for."""

    ticket: str  # made for one form, and good for one action
    premise: str  # what its page showed; see `rules.premises`


class Operator(NamedTuple):
    actor: str
    reason: str
    confirmation: Confirmation | None = None  # a command acts on the present state


class Action(NamedTuple):
    by: Operator
    verb: str
    scope: Scope
    name: str


class ChangedError(OperationError):
    def __init__(self) -> None:
        super().__init__(
            "Nothing was done, because things have changed since the page was opened. "
            "This is how they stand now."
        )


def audited(
    action: Action,
    change: Callable[[Transaction], tuple[T, str | None]],
    premise: Callable[[Transaction], str] = lambda _: "",
) -> T:
    """`change` returns its value and the record's detail, which is None if it changed nothing."""
    attempts: list[tuple[float, T]] = []
    confirmed = action.by.confirmation
    row = {"verb": action.verb, "scope": str(action.scope), "name": action.name}
    row |= {"actor": storable(action.by.actor), "reason": action.by.reason}
    row |= {"ticket": confirmed.ticket} if confirmed else {}

    def event(tx: Transaction) -> T:
        # An earlier attempt may have committed, and lost only the reply.
        for done_at, value in attempts:
            sql = "SELECT 1 FROM maintenance_action WHERE done_at = %s AND verb = %s"
            if tx.session.select(sql, done_at, action.verb):
                return value
        if confirmed and (_is_spent(tx.session, confirmed) or premise(tx) != confirmed.premise):
            raise ChangedError
        value, detail = change(tx)
        if detail is not None:
            now = tx.decision.now
            tx.session.insert("maintenance_action", [{**row, "done_at": now, "detail": detail}])
            attempts.append((now, value))
        return value

    try:
        # With every lock, so that no run can start unaware of a pause that has been reported.
        return decide(event, reach=Reach.EVERYTHING)
    except StoreUnavailableError:
        if not attempts:
            raise
    # A command's connection is new, so the store has not asked again whether it was done.
    return decide(event, reach=Reach.EVERYTHING)


def is_spent(confirmation: Confirmation) -> bool:
    return database.main.run(lambda session: _is_spent(session, confirmation))


def _is_spent(session: Session, confirmation: Confirmation) -> bool:
    sql = "SELECT 1 FROM maintenance_action WHERE ticket = %s"
    return bool(session.select(sql, confirmation.ticket))
