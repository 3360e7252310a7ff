"""What `import dpengine` adds to importing torch."""

import os
import subprocess
import sys

from benchmarks.timing import readings, summary

PROGRAM = (
    "import time, torch; t = time.perf_counter(); import dpengine; print(time.perf_counter() - t)"
)


def importing(setup):
    """From compiled files, as pip leaves them. The pass that isn't counted writes those."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}

    def measure():
        return float(subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment))

    (times,) = readings([measure], setup.repeats)
    yield "seconds to import dpengine after torch", summary(times, 3)
