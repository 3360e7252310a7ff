"""Makes this package and its modules importable by MinkowskiEngine's names."""

import sys

from dpengine.errors import UsageError

_OURS, _THEIRS = "dpengine.minkowski", "MinkowskiEngine"

_SUBMODULES = (
    "MinkowskiBroadcast",
    "MinkowskiChannelwiseConvolution",
    "MinkowskiCommon",
    "MinkowskiConvolution",
    "MinkowskiCoordinateManager",
    "MinkowskiInterpolation",
    "MinkowskiKernelGenerator",
    "MinkowskiNetwork",
    "MinkowskiNonlinearity",
    "MinkowskiNormalization",
    "MinkowskiOps",
    "MinkowskiPooling",
    "MinkowskiPruning",
    "MinkowskiSparseTensor",
    "MinkowskiTensor",
    "MinkowskiTensorField",
    "MinkowskiUnion",
)
"""Each holds some of the package's names, so the package itself can stand for it."""


def install() -> None:
    """Make `import MinkowskiEngine` give this package, for code that you can't edit.

    Call it before that code is imported. It also covers MinkowskiEngine's submodules, and affects
    only this process.

    Raises:
        UsageError: The real MinkowskiEngine is already imported.
    """
    if sys.modules.get(_THEIRS) not in (None, sys.modules[_OURS]):
        raise UsageError(
            "The real MinkowskiEngine is already imported, and code that uses it would keep it. "
            "Call dpengine.minkowski.install() before anything imports MinkowskiEngine."
        )
    for name in _modules_of(_OURS):
        sys.modules[_THEIRS + name.removeprefix(_OURS)] = sys.modules[name]


def uninstall() -> None:
    """Undo `install()`. Modules that have already imported this package keep it."""
    if sys.modules.get(_THEIRS) is sys.modules[_OURS]:
        for name in _modules_of(_THEIRS):
            del sys.modules[name]


def add_submodules() -> None:
    package = sys.modules[_OURS]
    sys.modules[f"{_OURS}.MinkowskiFunctional"] = package.MinkowskiFunctional
    for name in _SUBMODULES:
        sys.modules[f"{_OURS}.{name}"] = package
        vars(package).setdefault(name, package)  # where a class has the name, it keeps it


def _modules_of(package: str) -> list[str]:
    return [name for name in list(sys.modules) if f"{name}.".startswith(f"{package}.")]
