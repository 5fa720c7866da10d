"""The admin's pages. They are on Django's default site; `register` adds them to another."""

from django.contrib import admin

from maintenance.models import Action, Deferral, JobState, Lease, Task, UnguardedTask
from maintenance.rules.records import Scope

from . import actions, front_page
from .base import StatusAdmin
from .confirming import page
from .jobs import job_list
from .leases import lease_list, lease_page
from .log import action_list
from .overview import streak_list, task_list
from .parked import parked_list
from .task_page import task_page
from .unguarded import unguarded_list

__all__ = ["register"]


class TaskAdmin(StatusAdmin):
    pages = {
        "changelist": task_list,
        "detail": task_page,
        "run": page(actions.run, "run_task", Scope.TASK),
        "pause": page(actions.pause, "pause_task", Scope.TASK),
        "resume": page(actions.resume, "resume_task", Scope.TASK),
        "parked": parked_list,
        "cancel": page(actions.cancel, "cancel_call", Scope.TASK),
        "clear": page(actions.clear, "clear_alarm", Scope.TASK),
        "forget": page(actions.forget, "forget_task", Scope.TASK),
        "pause_all": page(actions.pause, "pause_task", Scope.ALL),
        "resume_all": page(actions.resume, "resume_task", Scope.ALL),
    }


class JobAdmin(StatusAdmin):
    pages = {"changelist": job_list}


class StreakAdmin(StatusAdmin):
    pages = {"changelist": streak_list}


class LeaseAdmin(StatusAdmin):
    pages = {
        "changelist": lease_list,
        "detail": lease_page,
        "pause": page(actions.pause, "pause_task", Scope.LEASE),
        "resume": page(actions.resume, "resume_task", Scope.LEASE),
        "release": page(actions.release, "release_lease", Scope.LEASE),
    }


class UnguardedAdmin(StatusAdmin):
    pages = {"changelist": unguarded_list}


class ActionAdmin(StatusAdmin):
    pages = {"changelist": action_list}


def register(site: admin.AdminSite) -> None:
    """Add every page to `site`. They link to each other, so they come together."""
    site.register(Task, TaskAdmin)
    site.register(JobState, JobAdmin)
    site.register(Deferral, StreakAdmin)
    site.register(Lease, LeaseAdmin)
    site.register(UnguardedTask, UnguardedAdmin)
    site.register(Action, ActionAdmin)
    front_page.add_to(site)


register(admin.site)
