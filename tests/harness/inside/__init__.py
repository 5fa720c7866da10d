"""Code that runs inside a site's processes. Task bodies use `record` and `wait_for_gate`."""

import os
import time
from pathlib import Path

from celery import current_task

from tests.harness.witness import Witness


def site_directory():
    return Path(os.environ["SITE_DIRECTORY"])


def record(event, **fields):
    """Tell the witness, adding the task's name, the call's id and the worker's name."""
    if current_task:
        request = current_task.request
        fields = {"task": current_task.name, "id": request.id, "worker": request.hostname, **fields}
    Witness(site_directory() / "witness.jsonl").record(event, **fields)


def arriving_message():
    """In a `task_prerun` handler. The request itself does not show that a message is a wake."""
    from maintenance.celery.task import _arriving

    return _arriving.get()


def gate_is_open(name):
    return (site_directory() / "gates" / name).exists()


def wait_for_gate(name):
    """Block until the test calls `site.open_gate(name)`."""
    while not gate_is_open(name):
        time.sleep(0.02)
