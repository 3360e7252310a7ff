"""Python's global interpreter lock, which lets one replica's thread run Python at a time."""

import sys
import sysconfig


def is_locked() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def was_locked_by_an_import() -> bool:
    """Free-threaded Python turns the lock on for an extension that doesn't vouch for itself."""
    is_free_threaded = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
    return is_free_threaded and is_locked() and getattr(sys.flags, "gil", None) is None
