import subprocess

from tests.faults.tasks import guarded, witnessed
from tests.harness.inside import wait_for_gate


@guarded("backup", lease_ttl=5)
def backup(command, lease="heavy"):
    with witnessed():
        wait_for_gate("dump")
        subprocess.run(command, check=True)
    return "done"
