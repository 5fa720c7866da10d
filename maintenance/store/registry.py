"""The list of known tasks, for processes that cannot import them."""

import json
from collections.abc import Collection, Iterable
from functools import lru_cache

from maintenance.rules.limits import storable
from maintenance.rules.options import options_from, options_text
from maintenance.rules.spec import Spec

from . import database
from .session import Session

_written_at: dict[tuple[Spec, bool], float] = {}


def register(specs: Iterable[Spec]) -> None:
    ordered = sorted(specs, key=lambda spec: spec.name)

    def work(session: Session) -> None:
        # One row a statement, each its own commit: never a second lock that could deadlock.
        known = dict(session.select("SELECT name, spec FROM maintenance_task"))
        for spec in ordered:
            if known.get(spec.name) != _stored(spec):
                write(session, spec, session.now())
                session.flush()

    database.main.run(work)


def register_unguarded(unguarded: Collection[str], guarded: Collection[str]) -> None:
    """Record which of a worker's tasks have no guard, so that their schedules raise no alarm."""

    def work(session: Session) -> None:
        known = {name for (name,) in session.select("SELECT name FROM maintenance_unguardedtask")}
        session.delete("maintenance_unguardedtask", "name", known.intersection(guarded))
        session.flush()
        # In one order, so that workers that start together cannot deadlock.
        rows = [{"name": name} for name in sorted(set(map(storable, unguarded)) - known)]
        session.upsert("maintenance_unguardedtask", "name", rows, ())

    database.main.run(work)


def note_run(session: Session, spec: Spec, now: float, *, succeeded: bool) -> None:
    """A worker writes once a second at most, or runs would commit in single file behind this row.

    Status finds the successes since then among the runs.
    """
    if not 0 <= now - _written_at.get((spec, succeeded), 0) < 1:
        write(session, spec, now, succeeded=succeeded)
        if database.main.keep_open and spec.app is not None:
            session.on_commit(lambda: _written_at.update({(spec, succeeded): now}))


def write(session: Session, spec: Spec, now: float, *, succeeded: bool = False) -> None:
    success = {"last_success_at": now} if succeeded else {}
    row = {"name": spec.name, "spec": _stored(spec), "first_seen_at": now, **success}
    session.upsert("maintenance_task", "name", [row], ["spec", *success])


def spec_from(name: str, text: str) -> Spec:
    """It takes only the keys that it knows, since a newer release may have written more."""
    values = json.loads(text)
    leases, shared = tuple(values["leases"]), tuple(values.get("shared", ()))
    return Spec(name, options_from(text), leases, values["fixed"], values["app"], shared)


@lru_cache(maxsize=4096)
def _stored(spec: Spec) -> str:
    options = json.loads(options_text(spec.options))
    leases = {"leases": spec.leases, "shared": spec.shared, "fixed": spec.fixed}
    return json.dumps({**options, **leases, "app": spec.app})
