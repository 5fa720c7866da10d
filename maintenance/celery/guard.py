"""A task's options, gathered from the settings and its decorator."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from django.core.exceptions import ImproperlyConfigured

from maintenance.conf import Config, config
from maintenance.rules import jobs, twins
from maintenance.rules.jobs import Job
from maintenance.rules.leases import Leases, leases_of
from maintenance.rules.limits import checked_name
from maintenance.rules.options import OPTION_NAMES, watched
from maintenance.rules.spec import Spec
from maintenance.rules.templates import Templates

from . import apps
from .incoming import SCHEDULE_HEADER


class Guard(NamedTuple):
    """What makes a call's leases and job out of its arguments."""

    spec: Spec
    lease: Templates
    key: Templates | None

    def leases(self, args: Any, kwargs: Any) -> Leases:
        if self.spec.fixed:
            return Leases(self.spec.leases, self.spec.shared)
        return leases_of(self.lease.fill(args, kwargs))

    def keyed_job(self, args: Any, kwargs: Any) -> Job | None:
        if self.key is None:
            return None
        key = self.key.fill(args, kwargs)
        if key is None:
            raise TypeError("The `key` function returned None, which names no job.")
        text = ", ".join(map(str, key)) if isinstance(key, tuple | list) else str(key)
        return jobs.keyed(self.spec.name, checked_name(text, "key"))

    def scheduled_job(self, args: Any, kwargs: Any, headers: Mapping[str, Any]) -> Job:
        """The job of a schedule that sends these arguments and custom headers."""
        own = twins.identifying(headers, config().ignore_headers)
        schedule = str(own.pop(SCHEDULE_HEADER, ""))
        arguments = twins.bound_arguments(self.lease.signature, args, kwargs)
        return jobs.scheduled(self.spec.name, arguments, own, schedule)

    def possible_job(self, args: Any, kwargs: Any, headers: Mapping[str, Any]) -> str:
        """For a call sent by hand: the id of its scheduled job, should that job exist."""
        if self.key or not twins.is_plain((args, kwargs)):
            return ""
        return self.scheduled_job(args, kwargs, headers).id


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


def is_watched(task: Any) -> bool:
    """Whether it has `lease=[]`, or has no guard under `WATCH`, which follows it if scheduled."""
    if not hasattr(task, "_declares_options"):
        return config().watch
    try:
        return guard_of(task).spec.watched
    except ImproperlyConfigured:
        return False


def _make(task: Any, settings: Config) -> Guard:
    name = checked_name(task.name, "task name")
    # Read from the class, so that a function given as `lease` is not bound to the task.
    declared = {
        option: vars(task)[option] if option in vars(task) else getattr(task.__class__, option)
        for option in OPTION_NAMES
        if getattr(task, "_declares_options", False) and hasattr(task, option)
    }
    listed = settings.tasks.get(name, {})
    if not hasattr(task, "_declares_options"):
        declared = {"lease": [], "key": None}
    options = settings.defaults.given({**declared, **listed})
    if options.lease == ():
        # The setting can take a guard off, and the options that went with it.
        options = watched(options, listed if "lease" in listed else {**declared, **listed})
    if options.stay_in_window and not (options.window or settings.defaults.stay_in_window):
        raise ValueError("stay_in_window needs a window.")
    own_name = name.replace("{", "{{").replace("}", "}}")
    lease = Templates("lease", (own_name,) if options.lease is None else options.lease, task.run)
    given = (options.key,) if isinstance(options.key, str) else options.key
    key = Templates("key", given, task.run) if given else None
    fixed = None if lease.fixed is None else leases_of(lease.fixed) if lease.fixed else Leases()
    zone, app = apps.time_zone(task.app), apps.name_of(task.app)
    return Guard(Spec.of(name, options, zone, fixed=fixed, app=app), lease, key)
