"""Running compiled replicas side by side, although compiling is not thread-safe."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dpengine import _torch_compat as compat
from dpengine.parallel.fast_path import FastPath
from dpengine.parallel.threads.serial import ObservedBehavior, RetryStep

_STANCE = "fail_on_recompile"
_MOST_RETRIES = 32


class CompilePolicy:
    """Replicas run one at a time while they compile, and otherwise side by side.

    Side by side, an attempt to compile is an error. The step is then repeated one at a time.
    """

    def __init__(self, replicas: int) -> None:
        self._replicas, self._retries = replicas, 0
        self._path = FastPath(
            "Running compiled replicas side by side", "DPENGINE_PARALLEL_COMPILED"
        )
        self.must_compile = False
        """Set until the present step has succeeded."""

    @property
    def is_always_serial(self) -> bool:
        return not (self._path.is_on and compat.has_default_compile_stance())

    def is_serial(self, behavior: ObservedBehavior) -> bool:
        return self.must_compile or not behavior.has_run or self.is_always_serial

    @contextmanager
    def applied(self, is_serial: bool) -> Iterator[None]:
        """Around one pass of the replicas. The stance holds for the whole process meanwhile."""
        compat.prepare_compiler()
        if is_serial:
            # Each replica compiles for its own device, and all of that counts against one limit.
            with compat.recompile_limits_times(self._replicas):
                yield
            return
        try:
            with torch.compiler.set_stance(_STANCE):
                yield
        except RuntimeError as error:
            if _STANCE not in str(error):
                raise
            self.must_compile, self._retries = True, self._retries + 1
            if self._retries == _MOST_RETRIES:
                self._path.fail(f"the model was compiled again in {self._retries} steps")
            raise RetryStep("the model must be compiled again, one replica at a time") from None
