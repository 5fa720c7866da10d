"""The base class of guarded tasks."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from celery.contrib.django.task import DjangoTask
from celery.exceptions import Ignore
from django.core.exceptions import ImproperlyConfigured

from maintenance.conf import Config, config
from maintenance.options import OPTION_NAMES, LeaseNames, cleaned, stored_window
from maintenance.rules.limits import checked_name
from maintenance.rules.spec import Spec
from maintenance.runtime.guard import Guard
from maintenance.runtime.hold import active
from maintenance.runtime.inline import guarded

from . import apps as celery_apps
from .gate import Gate

if TYPE_CHECKING:
    _Base = DjangoTask[..., Any]
else:
    _Base = DjangoTask

_START_PENDING = "_maintenance_before_start"


class LeasedTask(_Base):
    """Runs only while it holds its lease, and otherwise waits its turn in the database.

    List it before a project's own base class: that one's `before_start` and `__call__` then run
    under the lease, and not at all for a deferred call.
    """

    #: False for a task guarded by `MAINTENANCE["TASKS"]`, whose attributes are not our options.
    _declares_options = True
    #: The task's `track_started`, once the gate has taken that over.
    _reports_start = False
    _resolved: tuple[Config, Guard, LeaseNames] | None = None

    def before_start(self, task_id: str, args: Any, kwargs: Any) -> None:
        vars(self.request)[_START_PENDING] = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        request = self.request
        start_pending = vars(request).pop(_START_PENDING, False)
        guard, lease_names = self._guard()

        def body() -> Any:
            if start_pending:
                super(LeasedTask, self).before_start(request.id or "", args, kwargs)
            return self._call_unguarded(args, kwargs)

        # A task that calls itself sees its worker's request, but is under a hold by then.
        if not (request.called_directly or request.is_eager or active.get()):
            try:
                return Gate(self, guard, lease_names, args, kwargs).run(body)
            except Ignore as ignore:
                # Celery formats its traceback twice, which costs as much as the deferral did.
                raise ignore.with_traceback(None) from None
        # With task_always_eager, a test's delay() stands in for a send, which atomic() allows.
        stand_in = bool(request.is_eager and self.app.conf.task_always_eager)
        with guarded(guard, lease_names(args, kwargs), stand_in=stand_in):
            return body()

    def _call_unguarded(self, args: Any, kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs)

    def _guard(self) -> tuple[Guard, LeaseNames]:
        settings = config()
        if self._resolved is None or self._resolved[0] is not settings:
            try:
                self._resolved = (settings, *self._resolve(settings))
            except (TypeError, ValueError) as error:
                raise ImproperlyConfigured(f"Task {self.name}: {error}") from None
        return self._resolved[1:]

    def _resolve(self, settings: Config) -> tuple[Guard, LeaseNames]:
        name = checked_name(self.name, "task name")
        # Read statically, so that a function given as `lease` is not bound to the task.
        declared = {
            option: cleaned(
                option, vars(self)[option] if option in vars(self) else getattr(type(self), option)
            )
            for option in OPTION_NAMES
            if self._declares_options and hasattr(self, option)
        }
        options = replace(settings.defaults, **{**declared, **settings.tasks.get(name, {})})
        lease_names = LeaseNames(name, options, self.run)
        spec = Spec(
            name=name,
            max_wait=options.max_wait,
            leases=lease_names.fixed or (options.lease if isinstance(options.lease, tuple) else ()),
            fixed=lease_names.fixed is not None,
            stale_after=options.stale_after,
            start_window=stored_window(options.window, str(self.app.conf.timezone or "UTC")),
            app=celery_apps.name_of(self.app),
        )
        return Guard(spec, options), lease_names
