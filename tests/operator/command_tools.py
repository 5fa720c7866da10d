import io
from typing import NamedTuple

import pytest
from django.core.management import CommandError, call_command

from tests.contract.stage import Stage


class Done(NamedTuple):
    code: int
    out: str
    error: str


def maintenance(*arguments):
    out, code, error = io.StringIO(), 0, ""
    try:
        call_command("maintenance", *arguments, stdout=out, stderr=io.StringIO())
    except CommandError as failure:
        code, error = failure.returncode, str(failure)
    except SystemExit as stop:
        code = stop.code
    return Done(code, out.getvalue(), error)


@pytest.fixture(name="stage")
def stage_fixture(transactional_db, monkeypatch):
    stage = Stage(monkeypatch)
    yield stage
    stage.close()
    stage.app.tasks.clear()  # Status lists the tasks of every app that is still in memory.
