"""Run as a script: starts a program, and prints its seconds and peak memory as JSON.

A process's peak starts from its parent's size, so the parent has to be as small as this one.
"""

import json
import resource
import subprocess
import sys
import time

started = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
seconds = time.perf_counter() - started
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(json.dumps({"seconds": seconds, "bytes": peak * (1 if sys.platform == "darwin" else 1024)}))
