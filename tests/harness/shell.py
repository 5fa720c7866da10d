import threading
from multiprocessing import Pipe

from tests.harness.waiting import TIMEOUT


class Shell:
    """A long-lived process inside a site. It answers in milliseconds; manage.py takes a second."""

    def __init__(self, site):
        self._lock = threading.Lock()
        self._connection, remote = Pipe()
        with remote:
            arguments = ["-m", "tests.harness.inside.shell", str(remote.fileno())]
            self.process = site.spawn("shell", arguments, pass_fds=[remote.fileno()])

    def call(self, function, args, kwargs):
        with self._lock:
            try:
                self._connection.send((function, args, kwargs))
                if not self._connection.poll(TIMEOUT):
                    self.process.kill()  # Its late answer would be taken for the next one.
                value, error = self._connection.recv()
            except (EOFError, ConnectionError):
                problem = f"No answer from {function.__name__}.\n{self.process.describe()}"
                raise RuntimeError(problem) from None
        if error:
            raise RuntimeError(f"{function.__name__} failed inside the site:\n{error}")
        return value

    def close(self):
        self.process.kill()
        self._connection.close()
