import time

from tests.harness.inside import record


def empty(number):
    """Does nothing but tell the witness."""
    record("ran", number=number, cpu=time.process_time())
