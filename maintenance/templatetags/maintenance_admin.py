"""How the admin's pages show names, times and states, and link to each other."""

import re
from collections.abc import Collection, Iterable

from django import template
from django.template import RequestContext
from django.utils.html import escape, format_html, format_html_join
from django.utils.safestring import mark_safe

from maintenance import times, wording
from maintenance.beat import periodic_tasks
from maintenance.forecast.ahead import Ahead
from maintenance.links import page_url
from maintenance.rules.calls import Call
from maintenance.rules.records import Pause
from maintenance.rules.schedules import Schedule
from maintenance.rules.states import Finding
from maintenance.status import diagnosis
from maintenance.status.bad_jobs import BadJob
from maintenance.status.current import LeaseStatus, TaskStatus
from maintenance.status.progress import describe_progress
from maintenance.status.rates import awaited_rate
from maintenance.times import exact_time, relative
from maintenance.values import utc

register = template.Library()
register.filter(wording.duration)
register.filter(diagnosis.heartbeat_at)
register.filter(wording.label)
register.filter(wording.plural)
register.filter(wording.printable)
register.filter(awaited_rate)
register.filter("progress", describe_progress)
register.filter("has_expired", Call.hold_expired)


@register.filter
def prose(sentence: str) -> str:
    return mark_safe(re.sub("`([^`]+)`", r"<code>\1</code>", escape(sentence)))  # noqa: S308


@register.filter
def badge(state: str) -> str:
    return format_html('<span class="badge badge-{0}">{0}</span>', state)


@register.filter
def minus(later: float, earlier: float) -> float:
    return later - earlier


@register.filter
def summary(finding: Finding) -> str:
    return prose(wording.printable(diagnosis.summary(finding)))


@register.filter
def detail(finding: Finding) -> str:
    """The summary, to go beside a badge that has the state."""
    rest = diagnosis.summary(finding).removeprefix(finding.state).lstrip(":, ")
    return prose(wording.printable(rest))


@register.simple_tag
def finding_of(task: TaskStatus, finding: Finding) -> str:
    words = summary(finding) if len(task.bad_states) > 1 else detail(finding)
    job = task.job_name(finding)
    return format_html("<code>{}</code>: {}", wording.label(job), words) if job else words


@register.simple_tag(takes_context=True)
def job_link(context: RequestContext, job: BadJob) -> str:
    name = wording.with_job(job.task.name, job.name)
    return _link(page_url(context.request, "task_detail", name=job.task.name, job=job.id), name)


@register.simple_tag(takes_context=True)
def page(context: RequestContext, page: str, **query: object) -> str:
    return page_url(context.request, page, **query)


@register.simple_tag(takes_context=True)
def kept_query(context: RequestContext, *replaced: str) -> str:
    """Hidden fields, so that one form of a page keeps what the others have chosen."""
    kept = (item for item in context.request.GET.items() if item[0] not in replaced)
    return format_html_join("", '<input type="hidden" name="{}" value="{}">', kept)


@register.simple_tag(takes_context=True)
def task_link(context: RequestContext, name: str) -> str:
    return _link(page_url(context.request, "task_detail", name=name), name)


@register.simple_tag(takes_context=True)
def lease_link(context: RequestContext, name: str) -> str:
    return _link(page_url(context.request, "lease_detail", name=name), name)


@register.simple_tag(takes_context=True)
def lease_links(context: RequestContext, names: Iterable[str], shared: Collection[str] = ()) -> str:
    links = ((lease_link(context, name), " (shared)" * (name in shared)) for name in names)
    return format_html_join(", ", "{}{}", links) or "-"


@register.simple_tag(takes_context=True)
def first_holders(context: RequestContext, lease: LeaseStatus, most: int) -> list[Call]:
    return lease.first_holders(most, context["now"])


@register.simple_tag(takes_context=True)
def schedule_link(context: RequestContext, schedule: Schedule, text: str) -> str:
    url, text = periodic_tasks.admin_url(context.request, schedule), wording.printable(text)
    return format_html('<a href="{}" title="{}">{}</a>', url, schedule.name, text) if url else text


@register.simple_tag(takes_context=True)
def when(context: RequestContext, moment: float | None) -> str:
    """Like "5 min ago" or "in 2 h", by the database's clock."""
    return _time(moment, relative(moment, context["now"]) or "") if moment else "-"


@register.simple_tag(takes_context=True)
def ago(context: RequestContext, moment: float | None) -> str:
    return _time(moment, times.ago(moment, context["now"]) or "") if moment else "-"


@register.simple_tag(takes_context=True)
def due(context: RequestContext, schedules: Schedule | list[Schedule]) -> str:
    """The earliest due time, which stands out once it has been missed."""
    owed = [s for s in (schedules if isinstance(schedules, list) else [schedules]) if s.due_at]
    if not owed:
        return "-"
    first = min(owed, key=lambda schedule: schedule.due_at or 0)
    moment = when(context, first.due_at)
    missed = first.is_missed(context["now"])
    return format_html('<strong class="alarm">missed, {}</strong>', moment) if missed else moment


@register.simple_tag(takes_context=True)
def expected_start(context: RequestContext, ahead: Ahead, call: Call) -> str:
    if (expected := ahead.start_of(call)) is None:
        return "-"
    at, is_bound, note = expected
    moment = "unknown" if at is None else when(context, at) if at > context["now"] else "now"
    if not is_bound:
        return moment
    later = "" if at is None else " or later"
    return format_html(
        '{}{}<div class="quiet">{}</div>', moment, later, prose(wording.printable(note))
    )


@register.simple_tag(takes_context=True)
def since(context: RequestContext, moment: float | None) -> str:
    return _time(moment, wording.duration(context["now"] - moment)) if moment else "-"


@register.simple_tag(takes_context=True)
def describe_pause(context: RequestContext, pause: Pause) -> str:
    return prose(wording.printable(diagnosis.describe_pause(pause, context["now"])))


def _link(url: str, name: str) -> str:
    # A dotted name wraps at its dots, and keeps each part whole.
    parts = escape(wording.label(name)).replace(".", ".<wbr>")
    return mark_safe(f'<a class="name" href="{escape(url)}">{parts}</a>')  # noqa: S308


def _time(moment: float, text: str) -> str:
    stamp = utc(moment).isoformat(timespec="seconds")
    # It can take the focus, which shows the exact time to those who cannot hover.
    markup = '<time tabindex="0" datetime="{}" title="{}">{}</time>'
    return format_html(markup, stamp, exact_time(moment), text)
