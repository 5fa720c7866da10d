import time

# Generous, because it is only ever reached by a test that is about to fail.
TIMEOUT = 60


def wait_until(condition, what, *, timeout=TIMEOUT, interval=0.05, explain=str):
    """Return the first true value of `condition()`, or raise with the text of `explain()`."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout} s for {what}.\n{explain()}")
        time.sleep(interval)
    return value
