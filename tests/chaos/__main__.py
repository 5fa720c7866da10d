import argparse
import secrets
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.chaos.brokers import BROKERS
from tests.chaos.databases import DATABASES
from tests.chaos.report import report
from tests.chaos.run import run


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.chaos",
        description="Run calls under faults on private servers, and check what became of them.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="of the plan")
    parser.add_argument("--calls", type=int, default=100_000, help="calls to send, besides ticks")
    parser.add_argument("--faults", type=int, default=1000, help="faults to spread among them")
    parser.add_argument("--workers", type=int, default=3, help="workers of four processes each")
    parser.add_argument("--kills", type=int, default=5, help="samples of each recovery time")
    parser.add_argument("--database", choices=DATABASES, default="postgresql", help="to start")
    parser.add_argument("--broker", choices=BROKERS, default="redis", help="to start")
    options = parser.parse_args()

    # So that the servers and workers are stopped in this case too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(f"Seed {options.seed}", flush=True)
    keep = Path(tempfile.gettempdir(), f"maintenance-chaos-{options.seed}-{time.time():.0f}")
    began = time.monotonic()

    def progress(calls, faults):
        if calls and calls % 5000 == 0:
            seconds = time.monotonic() - began
            print(f"{seconds:5.0f} s: {calls:,} calls, {faults:,} faults", flush=True)

    outcome = run(**vars(options), keep=keep, progress=progress)
    print(report(outcome))
    if outcome.verdict.violations:
        sys.exit(f"\nThe evidence and the logs are in {keep}")


main()
