import argparse
import fcntl
import os
import signal
import socket
import sys

import django
from django.conf import settings

from project.demo.services import ServiceExited, Services

CELERY = ["-m", "celery", "--app=project.celery"]
HOST = "127.0.0.1"


def main() -> None:
    parser = argparse.ArgumentParser(prog="make demo", description="Run the example site.")
    parser.add_argument(
        "--port", type=int, default=8000, help="if it is taken, or 0, any free port is used"
    )
    port = parser.parse_args().port

    os.environ["DJANGO_SETTINGS_MODULE"] = "project.settings"
    django.setup()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, interrupt)

    with (settings.DATA_DIR / "demo.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.exit(f"Another demo is running in {settings.DATA_DIR}.")
        try:
            run(port)
        except KeyboardInterrupt:
            pass
        except ServiceExited as error:
            sys.exit(str(error))


def run(preferred_port: int) -> None:
    from project.demo import narration, stage

    narration.say("Migrating, then starting a worker, beat and the admin...")
    stage.reset()
    username, password = stage.create_login()
    port = free_port(preferred_port)
    with Services(logs=settings.DATA_DIR) as services:
        services.start("worker", [*CELERY, "worker", "--concurrency=4", "--loglevel=INFO"])
        services.start(
            "admin", ["-m", "django", "runserver", "--noreload", "--insecure", f"{HOST}:{port}"]
        )
        services.wait_for_log("worker", " ready.")
        services.wait_for_log("admin", "Starting ")
        stage.schedule_jobs()
        services.start("beat", [*CELERY, "beat", "--loglevel=INFO"])
        narration.welcome(f"http://{HOST}:{port}/admin/", username, password, services.pid("beat"))
        narration.follow(services)


def free_port(preferred: int) -> int:
    try:
        listener = socket.create_server((HOST, preferred))
    except OSError:
        listener = socket.create_server((HOST, 0))
    with listener:
        return int(listener.getsockname()[1])


def interrupt(*_: object) -> None:
    # A second Ctrl-C must not cut the clean-up short.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


if __name__ == "__main__":
    main()
