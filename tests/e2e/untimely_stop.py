"""Has a prefork worker begin its warm shutdown just as a pool process reports its first task."""

import os
import signal
import time

from billiard.connection import Connection
from celery import signals


@signals.task_postrun.connect
def stop_the_worker(**_):
    send = Connection._send

    def send_and_lose_the_processor(self, data):
        send(self, data)
        time.sleep(0.3)

    Connection._send = send_and_lose_the_processor
    os.kill(os.getppid(), signal.SIGTERM)
