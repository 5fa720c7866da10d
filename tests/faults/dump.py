"""Runs a stock dump, and keeps it in mid-dump, with its table locks, by not reading its output."""

import subprocess
import sys

from tests.harness.inside import record, wait_for_gate


def dump(command):
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            next(line for line in process.stdout if b"Table structure" in line)
            record("dumping")
            wait_for_gate("dump may end")
            assert b"Dump completed" in process.stdout.read()
        except BaseException:
            process.kill()
            raise
    record("dumped")
    wait_for_gate("backup may end")
    record("backed up")


if __name__ == "__main__":
    dump(sys.argv[1:])
