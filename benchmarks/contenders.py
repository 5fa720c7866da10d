from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.sites import new_site

OURS = "django-celery-maintenance"
OTHER_CHECKOUT = "The other checkout"
OUR_APPS = ("maintenance",)
PGLOCK_APPS = ("pgactivity", "pglock")


@dataclass(frozen=True)
class Contender:
    """One row of a comparison. Its site's task module finds it in the setting `CONTENDER`."""

    label: str
    guard: Callable
    apps: tuple[str, ...] = ()
    settings: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)  # for the guard, by task name
    checkout: Path | None = None  # of this library, if not the present one

    def site(self, tasks, **settings):
        settings |= {"CONTENDER": self, **self.settings}
        return new_site(tasks, apps=self.apps, checkout=self.checkout, **settings)

    def task(self, name, body, lock):
        return self.guard(name, body, lock, **self.options.get(name, {}))
