import contextlib
import os
import signal
import subprocess

import psutil

from tests.harness.waiting import TIMEOUT, wait_until


class Process:
    """A program in a process group of its own, with its output in a file."""

    def __init__(self, name, command, log_path, **popen_options):
        self.name = name
        self.log_path = log_path
        self._killed = False
        with log_path.open("ab") as log:
            self._popen = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **popen_options,
            )
        self.pid = self._popen.pid
        self._identity = psutil.Process(self.pid)

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    @property
    def running(self):
        return self._popen.poll() is None

    def children(self):
        """Return its descendants, such as pool processes, as `psutil.Process` objects."""
        return self._identity.children(recursive=True)

    def describe(self, lines=60):
        state = "running" if self.running else f"exit code {self._popen.returncode}"
        return "\n".join([f"--- {self.name} ({state})", *self.log.splitlines()[-lines:]])

    def wait_for_log(self, text, timeout=TIMEOUT):
        def logged():
            running = self.running  # Read first: it may log the text and then exit.
            found = text in self.log
            if not (found or running):
                raise RuntimeError(f"Exited without logging {text!r}.\n{self.describe()}")
            return found

        wait_until(logged, f"{text!r} in the log", timeout=timeout, explain=self.describe)

    def wait(self, timeout=TIMEOUT):
        """Return its exit code."""
        what = f"{self.name} to exit"
        wait_until(lambda: not self.running, what, timeout=timeout, explain=self.describe)
        return self._popen.returncode

    def signal(self, number):
        """Signal the main process only."""
        self._popen.send_signal(number)

    def signal_group(self, number):
        """Signal it and its children, as a terminal does."""
        os.killpg(self.pid, number)

    def stop(self, timeout=TIMEOUT):
        """Ask for a warm shutdown, and return the exit code."""
        self.signal(signal.SIGTERM)
        return self.wait(timeout)

    def kill(self):
        """Kill it and its children, with no chance to clean up."""
        # The id of a group that has emptied can pass to an unrelated process.
        reused = psutil.pid_exists(self.pid) and not self._identity.is_running()
        if not (self._killed or reused):
            with contextlib.suppress(ProcessLookupError):
                self.signal_group(signal.SIGKILL)
        self._killed = True
        self._popen.wait()
