import time

from tests.harness.inside import record


def empty(number=0):
    """Does nothing but tell the witness."""
    record("ran", number=number, cpu=time.process_time())
