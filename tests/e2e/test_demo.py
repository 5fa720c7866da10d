"""`make demo`, as a newcomer meets it."""

import gzip
import json
import os
import re
import signal
import sys
from urllib.parse import urlsplit

import psutil
import pytest
import requests

from tests.harness import Process, environment, wait_until
from tests.harness.databases import new_database


@pytest.fixture
def database_url():
    if environment.DATABASE_URL.startswith("sqlite"):
        yield ""
        return
    database = new_database(environment.DATABASE_URL)
    database.create()
    yield urlsplit(environment.DATABASE_URL)._replace(path=f"/{database.name}").geturl()
    database.drop()


@pytest.fixture
def demo(tmp_path, database_url):
    pytest.importorskip("django_celery_beat")
    env = os.environ | {"DATA_DIR": str(tmp_path), "DATABASE_URL": database_url, "MAKEFLAGS": ""}
    command = ["make", "--assume-old=env", "demo", f"VENV={sys.prefix}", "ARGS=--port=0"]
    demo = Process("demo", command, tmp_path / "output", cwd=environment.REPOSITORY, env=env)
    yield demo
    if demo.running:
        demo.signal_group(signal.SIGTERM)
        demo.wait()
    print(demo.describe())


def signed_in_browser(output):
    address, username, password = re.findall(r"(?:Admin|Username|Password): +(\S+)", output)
    assert urlsplit(address).hostname == "127.0.0.1"
    browser = requests.Session()
    browser.trust_env = False
    form = browser.get(address)
    token = browser.cookies["csrftoken"]
    login = {"username": username, "password": password, "csrfmiddlewaretoken": token}
    index = browser.post(form.url, data=login)
    assert (index.status_code, index.url) == (200, address)
    return browser, index


def a_streak_crossed_both_blockers_and_ended(output):
    *ended, _open = output.split("backup's streak ended")
    for story in ended:
        deferrals = re.findall(r"backup deferred since (\S+) .* blocked by (.*)", story)
        blockers = " ".join(blocker for _, blocker in deferrals)
        if "sync" in blockers and "summary" in blockers:
            return len({since for since, _ in deferrals}) == 1
    return False


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.timeout(300)
def test_demo_replays_the_incident_and_ctrl_c_leaves_nothing(demo, tmp_path):
    demo.wait_for_log("Ctrl-C stops everything", timeout=120)

    browser, index = signed_in_browser(demo.log)
    with browser:
        links = set(re.findall(r'href="(/admin/maintenance/[^"]*|/static/[^"]+)"', index.text))
        assert "/admin/maintenance/" in links
        root = index.url.removesuffix("/admin/")
        assert {link: browser.get(root + link).status_code for link in links} == dict.fromkeys(
            links, 200
        )

    wait_until(
        lambda: a_streak_crossed_both_blockers_and_ended(demo.log),
        "the backup's streak to grow across sync and summary, and end",
        explain=demo.describe,
    )
    demo.wait_for_log("reindex resumed after product")

    processes = demo.children()
    assert len(processes) >= 4  # The demo itself, beat, the worker and the admin.
    os.kill(int(re.search(r"stop beat: kill (\d+)", demo.log)[1]), signal.SIGTERM)
    demo.wait_for_log("Beat has stopped")
    with browser:
        page = f"{index.url}maintenance/task/detail/?name=invoice"
        wait_until(
            lambda: re.search(r"\d+% \(\d+ of \d+\)", browser.get(page).text),
            "a tenant's progress to show",
            explain=demo.describe,
        )
    demo.signal_group(signal.SIGINT)
    demo.wait()
    assert list(filter(is_alive, processes)) == []

    backup = json.loads(gzip.decompress((tmp_path / "backup.json.gz").read_bytes()))
    assert {row["model"] for row in backup} == {"shop.product", "shop.sale"}
    assert "Traceback" not in demo.log + (tmp_path / "worker.log").read_text()
