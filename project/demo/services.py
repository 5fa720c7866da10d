"""The demo's child processes."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection
from pathlib import Path
from typing import Self

GRACE_SECONDS = 10


class ServiceExited(Exception):
    pass


class Services:
    """Python processes that all end when the `with` block does."""

    def __init__(self, logs: Path) -> None:
        self._logs = logs
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        for process in self._processes.values():
            process.terminate()
        for process in self._processes.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def start(self, name: str, arguments: list[str]) -> None:
        with self.log_path(name).open("w") as log:
            self._processes[name] = subprocess.Popen(
                [sys.executable, "-u", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                # Out of the terminal's reach: Celery takes a second signal for a cold shutdown.
                start_new_session=True,
            )

    def log_path(self, name: str) -> Path:
        return self._logs / f"{name}.log"

    def pid(self, name: str) -> int:
        return self._processes[name].pid

    def has_exited(self, name: str) -> bool:
        return self._processes[name].poll() is not None

    def check(self, optional: Collection[str] = ()) -> None:
        for name, process in self._processes.items():
            if name not in optional and self.has_exited(name):
                log = self.log_path(name).read_text()
                raise ServiceExited(f"{log[-3000:]}\nThe {name} exited with {process.returncode}.")

    def wait_for_log(self, name: str, text: str) -> None:
        while text not in self.log_path(name).read_text():
            self.check()
            time.sleep(0.1)
