"""Messages for the person at the terminal."""

import sys

from tqdm import tqdm


def say(message: str) -> None:
    """Print above any progress bar, on standard error, which leaves the output to the program."""
    tqdm.write(message, file=sys.stderr)


def plural(count: int, noun: str, ending: str = "s") -> str:
    return f"{count} {noun}{'' if count == 1 else ending}"
