"""How the admin's pages show names, times and states, and link to each other."""

import re
from collections.abc import Iterable

from django import template
from django.template import RequestContext
from django.utils.html import escape, format_html, format_html_join
from django.utils.safestring import mark_safe

from maintenance import wording
from maintenance.beat import periodic_tasks
from maintenance.links import page_url
from maintenance.rules.calls import Call
from maintenance.rules.records import Pause
from maintenance.rules.schedules import Schedule
from maintenance.status import diagnosis
from maintenance.status.current import TaskStatus
from maintenance.status.progress import describe_progress
from maintenance.times import exact_time, relative
from maintenance.values import utc

register = template.Library()
register.filter(wording.duration)
register.filter(wording.label)
register.filter(wording.plural)
register.filter(wording.printable)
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


@register.simple_tag
def state_of(task: TaskStatus) -> str:
    """The state, and under it the rest of the diagnosis's first sentence."""
    rest = diagnosis.summary(task.findings[0]).removeprefix(task.state).lstrip(":, ")
    if job := task.job_name(task.findings[0]):
        rest = f"`{job}`: {rest}"
    if (bad := len(task.troubles())) > 1:
        rest += f", and {wording.plural(bad - 1, 'more bad job')}"
    detail = prose(wording.printable(rest))
    return format_html('{}<div class="quiet">{}</div>', badge(task.state), detail)


@register.simple_tag(takes_context=True)
def page(context: RequestContext, page: str, **query: object) -> str:
    return page_url(context.request, page, **query)


@register.simple_tag(takes_context=True)
def task_link(context: RequestContext, name: str) -> str:
    return _link(context, "task_detail", name)


@register.simple_tag(takes_context=True)
def lease_link(context: RequestContext, name: str) -> str:
    return _link(context, "lease_detail", name)


@register.simple_tag(takes_context=True)
def lease_links(context: RequestContext, names: Iterable[str]) -> str:
    return format_html_join(", ", "{}", ((lease_link(context, name),) for name in names)) or "-"


@register.simple_tag(takes_context=True)
def schedule_link(context: RequestContext, schedule: Schedule, text: str) -> str:
    url, text = periodic_tasks.admin_url(context.request, schedule), wording.printable(text)
    return format_html('<a href="{}" title="{}">{}</a>', url, schedule.name, text) if url else text


@register.simple_tag(takes_context=True)
def when(context: RequestContext, moment: float | None) -> str:
    """Like "5 min ago" or "in 2 h", by the database's clock."""
    return _time(moment, relative(moment, context["now"]) or "") if moment else "-"


@register.simple_tag(takes_context=True)
def since(context: RequestContext, moment: float | None) -> str:
    return _time(moment, wording.duration(context["now"] - moment)) if moment else "-"


@register.simple_tag(takes_context=True)
def describe_pause(context: RequestContext, pause: Pause) -> str:
    return prose(wording.printable(diagnosis.describe_pause(pause, context["now"])))


def _link(context: RequestContext, page: str, name: str) -> str:
    url = page_url(context.request, page, name=name)
    # A dotted name wraps at its dots, and keeps each part whole.
    parts = format_html_join(mark_safe(".<wbr>"), "{}", zip(wording.label(name).split(".")))
    return format_html('<a class="name" href="{}">{}</a>', url, parts)


def _time(moment: float, text: str) -> str:
    stamp = utc(moment).isoformat(timespec="seconds")
    return format_html('<time datetime="{}" title="{}">{}</time>', stamp, exact_time(moment), text)
