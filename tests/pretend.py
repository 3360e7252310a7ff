"""The pretend GPUs' counters, where the tests run under `rehearsal/run`. Otherwise None."""

import os

if "CUDA_REHEARSAL_GPUS" in os.environ:
    import cuda_rehearsal
else:
    cuda_rehearsal = None
