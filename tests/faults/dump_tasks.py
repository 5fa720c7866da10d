from tests.faults.dump import dump
from tests.faults.tasks import guarded, witnessed


@guarded("backup")
def backup(command, lease="heavy"):
    with witnessed():
        dump(command)
    return "done"
