"""The entry point of `python -m dpengine` and of the installed `dpengine` command."""

import sys

from dpengine.cli.main import main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())
