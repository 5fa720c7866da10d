"""What the admin's tests share: a way to read pages, and the incident as history."""

import html
import json
import re
from urllib.parse import urlencode

from django.contrib import admin
from django.contrib.auth.models import Permission, User
from django.test import Client
from django.urls import path, reverse

from maintenance.admin import register
from maintenance.models import Run
from maintenance.status.current import read_status

other_site = admin.AdminSite(name="other")
register(other_site)
urlpatterns = [path("admin/", admin.site.urls), path("other/", other_site.urls)]


def url(page, **query):
    return f"{reverse(f'admin:maintenance_{page}')}?{urlencode(query)}"


def staff(client, *permissions):
    user = User.objects.create_user(f"staff{User.objects.count()}", is_staff=True)
    user.user_permissions.set(Permission.objects.filter(codename__in=permissions))
    client.force_login(user)
    return client


def open_form(client, address, **fields):
    """Open an action's page. The result submits it, as often as it is called."""
    hidden = dict(
        re.findall(r'name="(ticket|premise)" value="(.*?)"', client.get(address, follow=True).text)
    )
    data = {"reason": "Night Deploy", **hidden, **fields}
    return lambda: client.post(address, data, follow=True)


def new_session():
    client = Client()
    client.force_login(User.objects.create_superuser("operator"))
    return client.cookies["sessionid"].value


def words(markup):
    markup = markup if isinstance(markup, str) else markup.text
    markup = markup.replace("<wbr>", "")
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


def rows(response, within="result_list"):
    """The text of each row of the table at or after that id."""
    table = re.search(f'id="{within}".*?<tbody>(.*?)</tbody>', response.text, re.DOTALL)
    return [words(row) for row in table[1].split("<tr>")[1:]] if table else []


def names(response):
    return [row.split()[0] for row in rows(response)]


def run(task, started_at, ended_at, **fields):
    known = {"lease": "heavy", "first": True, "fence": 1, "result": "succeeded", "pid": 4021}
    return Run(task=task, started_at=started_at, ended_at=ended_at, **known | fields)


def past_streak(task, opened_at, ended_at, lease="heavy"):
    return {
        "task": task,
        "lease_set": json.dumps([lease]),
        "opened_at": opened_at,
        "ended_at": ended_at,
        "how": "revoked",
        "count": 3,
        "max_wait": 600,
        "longest_wait": ended_at - opened_at,
        "costs": json.dumps({"sync": ended_at - opened_at}),
    }


def stage_incident(stage):
    """For 8.5 hours two tasks take turns, while no worker takes the wakes of the backup."""
    backup = stage.task("backup", max_wait=600)
    sync, summary = stage.task("sync"), stage.task("summary")
    now = read_status().now
    before = now - 15.5 * 3600
    Run.objects.bulk_create(
        run(task, before + hour * 3600 + offset, before + hour * 3600 + offset + length)
        for hour in range(15)
        for task, offset, length in (("sync", 0, 1200), ("summary", 1500, 600))
    )
    stage.call(backup, queue="backups")
    stage.pass_time(900)
    held = stage.start(sync)
    stage.tick(backup, queue="backups")
    for turn in range(14):
        stage.pass_time(1500 if turn % 2 else 2700)
        following = stage.expect(sync if turn % 2 else summary)
        stage.work()
        held.end()
        stage.pass_time(60)  # The grant lapses.
        stage.run_held(following, stage.messages()[-1:])
        stage.tick(backup, queue="backups")
        held = following
    stage.pass_time(360)
