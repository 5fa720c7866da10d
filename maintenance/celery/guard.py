"""A task's options, gathered from the settings and its decorator."""

from typing import Any, NamedTuple

from django.core.exceptions import ImproperlyConfigured

from maintenance.conf import Config, config
from maintenance.rules.lease_names import LeaseNames
from maintenance.rules.limits import checked_name
from maintenance.rules.options import OPTION_NAMES
from maintenance.rules.spec import Spec

from . import apps


class Guard(NamedTuple):
    spec: Spec
    lease_names: LeaseNames


def guard_of(task: Any) -> Guard:
    """Raises `ImproperlyConfigured` for a wrong option."""
    settings = config()
    made_for, guard = vars(task).get("_guard", (None, None))
    if made_for is not settings:
        try:
            guard = _make(task, settings)
        except (TypeError, ValueError) as error:
            raise ImproperlyConfigured(f"Task {task.name}: {error}") from None
        vars(task)["_guard"] = settings, guard
    return guard  # type: ignore[no-any-return]


def _make(task: Any, settings: Config) -> Guard:
    name = checked_name(task.name, "task name")
    # Read from the class, so that a function given as `lease` is not bound to the task.
    declared = {
        option: vars(task)[option] if option in vars(task) else getattr(task.__class__, option)
        for option in OPTION_NAMES
        if task._declares_options and hasattr(task, option)
    }
    options = settings.defaults.given({**declared, **settings.tasks.get(name, {})})
    own_name = name.replace("{", "{{").replace("}", "}}")
    names = LeaseNames(options.lease or (own_name,), task.run)
    zone, app = apps.time_zone(task.app), apps.name_of(task.app)
    return Guard(Spec.of(name, options, zone, fixed=names.fixed, app=app), names)
