"""What `import dpengine` adds to importing torch."""

import subprocess
import sys

from benchmarks.timing import readings, summary

PROGRAM = (
    "import time, torch; t = time.perf_counter(); import dpengine; print(time.perf_counter() - t)"
)


def importing(setup):
    def measure():
        return float(subprocess.check_output([sys.executable, "-c", PROGRAM]))

    (times,) = readings([measure], setup.repeats)
    yield "seconds to import dpengine after torch", summary(times, 3)
