"""What importing dpengine does."""

import subprocess
import sys

IMPORT = """
import logging, os, random, signal, sys, threading, warnings
import numpy, torch, tqdm

def everything():
    return {
        "threads": (threading.active_count(), torch.get_num_threads()),
        "handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "random": (random.getstate(), numpy.random.get_state()[1].tolist()),
        "torch's random": torch.get_rng_state().tolist(),
        "warnings": list(warnings.filters),
        "logging": list(logging.root.handlers),
        "environment": dict(os.environ),
        "files": os.listdir(),
        "cuda": torch.cuda.is_initialized(),
    }

before, modules = everything(), set(sys.modules)
import dpengine
print([name for name, value in everything().items() if value != before[name]])
packages = {name.partition(".")[0] for name in sys.modules} - {x.partition(".")[0] for x in modules}
print(sorted(x for x in packages - sys.stdlib_module_names if not x.startswith("_sysconfigdata")))
"""


def test_importing_changes_nothing_and_loads_no_other_package():
    result = subprocess.run([sys.executable, "-c", IMPORT], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("[]\n['dpengine']\n", "")
