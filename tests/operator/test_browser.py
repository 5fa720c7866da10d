"""The admin in Chromium. With SCREENSHOTS set to a folder, each page is saved there."""

import os
import shutil
import socket
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.expected_conditions import presence_of_element_located, url_contains
from selenium.webdriver.support.wait import WebDriverWait

from maintenance.models import Run
from maintenance.operations import actions
from maintenance.rules.records import Scope
from maintenance.status.current import read_status
from maintenance.status.timeline import BUCKETS
from tests.contract.stage import state

from .admin_pages import new_session, run, stage_incident, url

pytestmark = pytest.mark.browser

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --hide-scrollbars"
)


@pytest.fixture
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in FLAGS.split() + ["--no-sandbox"] * root:
        options.add_argument(flag)
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as driver:
        yield driver


@pytest.fixture
def browser(chromium, stage, live_server, admin_client):
    log_in(chromium, live_server.url, admin_client.cookies["sessionid"].value)
    return chromium


def log_in(browser, address, session):
    cookie = {"name": "sessionid", "value": session, "url": address}
    browser.execute_cdp_cmd("Network.setCookie", cookie)


def show(browser, address, width, height, scheme):
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
    browser.get(address)


def photograph(browser, name):
    if folder := os.environ.get("SCREENSHOTS"):
        browser.save_screenshot(Path(folder, f"{name}.png"))


def find(browser, selector, by=By.CSS_SELECTOR):
    return WebDriverWait(browser, 60).until(presence_of_element_located((by, selector)))


def overflow(browser):
    """By how many pixels the page, or the table of a list, is too wide."""
    return browser.execute_script(
        "return Math.max(...[...document.querySelectorAll('html, main, .results')]"
        ".map(e => e.scrollWidth - e.clientWidth))"
    )


def test_incident_shows_at_a_glance_and_every_page_fits(stage, browser, live_server):
    stage_incident(stage)
    show(browser, live_server.url + url("lease_detail", name="heavy"), 1400, 440, "light")
    photograph(browser, "timeline")  # docs/images/timeline.png
    wait = find(browser, "rect.waited.too-long").rect
    assert find(browser, ".caption").text.startswith("Waiting for 8 h 30 min")

    def holds_during_wait(colour):
        bars = [
            bar.rect for bar in browser.find_elements(By.CSS_SELECTOR, f"#holds-{colour} .held")
        ]
        return sum(wait["x"] < bar["x"] + bar["width"] / 2 for bar in bars)

    assert [holds_during_wait(colour) for colour in range(3)] == [0, 7, 8]

    for page, name in (
        *((f"{model}_changelist", "") for model in ("task", "deferral", "lease")),
        *(("task_detail", "backup"), ("lease_detail", "heavy"), ("lease_pause", "heavy")),
    ):
        for width, scheme in ((1400, "light"), (375, "dark")):
            show(browser, live_server.url + url(page, name=name), width, 900, scheme)
            photograph(browser, f"{page}-{scheme}")
            assert overflow(browser) <= 0, page
    assert [log for log in browser.get_log("browser") if "favicon" not in log["message"]] == []


def test_crowded_week_is_drawn_with_few_bars_and_its_pause(stage, browser, live_server):
    start = read_status().now - 6 * 86400
    Run.objects.bulk_create(
        run(f"task{n % 20}", at, at + 20 + n % 20 * 3, waiting_since=at - n % 7 * 60)
        for n in range(5000)
        for at in [start + n * 100]
    )
    actions.pause(Scope.LEASE, "heavy", 86400, actions.operator("deploy", "new disks"))
    stage.pass_time(8 * 3600)
    address = live_server.url + url("lease_detail", name="heavy", period="week")
    show(browser, address, 1400, 900, "dark")
    photograph(browser, "crowded")
    assert "8 other tasks" in find(browser, "#timeline").text
    assert find(browser, "rect.paused").rect["width"] > 20
    assert len(browser.find_elements(By.CSS_SELECTOR, "rect.held")) < BUCKETS


def test_operator_pauses_a_task_from_the_overview(stage, browser, live_server):
    stage.task("backup")
    show(browser, live_server.url + url("task_changelist"), 1400, 900, "light")
    find(browser, "backup", By.LINK_TEXT).click()
    find(browser, "PAUSE", By.LINK_TEXT).click()
    find(browser, "#id_reason").send_keys("disk swap\n")
    assert find(browser, ".messagelist .success").text == "Paused the task backup for 1 h."
    assert state("backup") == "paused"


def test_long_names_and_reasons_fit_and_filters_come_first_on_a_phone(stage, browser, live_server):
    name, lease = "W" * 190, "L" * 190
    stage.call(stage.task(f"{name}f", lambda tenant: 1 / 0, lease=lease, key="{tenant}"), "K" * 190)
    stage.start(stage.task(f"{name}h", lease=lease))
    stage.call(stage.task(name, lease=lease, max_wait=60))
    actions.pause(Scope.TASK, f"{name}f", 3600, actions.operator("A" * 150, "R" * 400))
    stage.pass_time(700)
    lists = [f"{model}_changelist" for model in ("task", "jobstate", "deferral", "lease", "action")]
    pages = {page: url(page) for page in lists} | {
        "front": "/admin/",
        "task": url("task_detail", name=name),
        "failed": url("task_detail", name=f"{name}f"),
        "lease": url("lease_detail", name=lease),
    }
    for page, address in pages.items():
        for width in (1280, 375):
            show(browser, live_server.url + address, width, 1000, "light")
            photograph(browser, f"long-{page}-{width}")
            assert overflow(browser) <= 0, (page, width)
        if page in lists:
            assert (
                find(browser, "#changelist-filter").rect["y"]
                < find(browser, "#result_list").rect["y"]
            )


def serve(site):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = ["-m", "django", "runserver", "--noreload", "--insecure", f"127.0.0.1:{port}"]
    site.spawn("web", arguments, settings={"ALLOWED_HOSTS": ["127.0.0.1"]}).wait_for_log("Quit the")
    return f"http://127.0.0.1:{port}"


def test_operator_finds_a_tenant_and_a_wait_of_a_real_worker(chromium, new_site):
    site = new_site("tests.operator.tenant_tasks")
    site.worker()
    address = serve(site)
    log_in(chromium, address, site.call(new_session))
    for call in [site.send("shop.sync", [f"tenant-{n}", "hunter2"]) for n in (1, 17, 27, 1234)]:
        site.result(call)
    site.wait_for_event("start", id=site.send("shop.backup"))
    site.send("shop.backup")
    site.wait_until(lambda: site.task_status("shop.backup")["state"] == "starved", "starvation")

    for width in (1280, 375):

        def look(name, width=width):
            photograph(chromium, f"worker-{name}-{width}")
            assert overflow(chromium) <= 0, name
            assert "hunter2" not in chromium.page_source

        show(chromium, f"{address}/admin/", width, 1300, "light")
        look("front")
        find(chromium, "3 jobs", By.PARTIAL_LINK_TEXT).click()
        field = find(chromium, "#searchbar")
        look("jobs")
        field.send_keys("tenant-1234\n")
        WebDriverWait(chromium, 60).until(url_contains("q=tenant-1234"))
        find(chromium, "#result_list tbody th a").click()
        assert "raised PermissionError" in find(chromium, "#diagnosis").text
        assert "TimeoutError" not in chromium.page_source
        moment = find(chromium, "#runs time")
        moment.click()
        shown = "return getComputedStyle(arguments[0], '::after').content"
        assert moment.get_attribute("title") in chromium.execute_script(shown, moment)
        look("job")
        for page, name in (("changelist", ""), ("detail", "shop.sync"), ("detail", "shop.backup")):
            chromium.get(address + url(f"task_{page}", **({"name": name} if name else {})))
            look(name or "tasks")

        chromium.get(address + url("lease_detail", name="heavy"))
        look("timeline")
        on_top = (
            "const r = arguments[0].getBoundingClientRect();"
            "return document.elementFromPoint(r.x + r.width / 2, r.y + r.height / 2).classList[0]"
        )
        bar = chromium.find_elements(By.CSS_SELECTOR, "rect.waited")[0]
        assert chromium.execute_script(on_top, bar) == "waited"
        find(chromium, ".exact summary").send_keys("\n")
        assert "shop.backup held it for" in find(chromium, ".exact").text
    site.open_gate("done")
