"""The admin in Chromium. With SCREENSHOTS set to a folder, each page is saved there."""

import os
import shutil
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.expected_conditions import presence_of_element_located
from selenium.webdriver.support.wait import WebDriverWait

from maintenance.models import Run
from maintenance.operations import actions
from maintenance.rules.records import Scope
from maintenance.status.current import read_status
from maintenance.status.timeline import BUCKETS
from tests.contract.stage import state

from .admin_pages import run, stage_incident, url

pytestmark = pytest.mark.browser

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --hide-scrollbars"
)


@pytest.fixture
def browser(stage, live_server, admin_client):
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in FLAGS.split() + ["--no-sandbox"] * root:
        options.add_argument(flag)
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as driver:
        cookie = {"name": "sessionid", "value": admin_client.cookies["sessionid"].value}
        driver.execute_cdp_cmd("Network.setCookie", {**cookie, "url": live_server.url})
        yield driver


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


def test_incident_shows_at_a_glance_and_every_page_fits(stage, browser, live_server):
    stage_incident(stage)
    show(browser, live_server.url + url("lease_detail", name="heavy"), 1400, 440, "light")
    photograph(browser, "timeline")  # docs/images/timeline.png
    wait = find(browser, "rect.waited.too-long").rect
    assert find(browser, ".caption").text.startswith("Waiting for 8 h 30 min")

    def holds_during_wait(colour):
        bars = [bar.rect for bar in browser.find_elements(By.CSS_SELECTOR, f"#holds-{colour} rect")]
        return sum(wait["x"] < bar["x"] + bar["width"] / 2 for bar in bars)

    assert [holds_during_wait(colour) for colour in range(3)] == [0, 7, 8]

    for page, name in (
        *((f"{model}_changelist", "") for model in ("task", "deferral", "lease")),
        *(("task_detail", "backup"), ("lease_detail", "heavy"), ("lease_pause", "heavy")),
    ):
        for width, scheme in ((1400, "light"), (375, "dark")):
            show(browser, live_server.url + url(page, name=name), width, 900, scheme)
            photograph(browser, f"{page}-{scheme}")
            overflow = "const e = document.querySelector('main'); return e.scrollWidth - innerWidth"
            assert browser.execute_script(overflow) <= 0, page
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
