"""Running one model on several devices from one process. Knows nothing of training."""

from dpengine.parallel.batch import known_types  # noqa: F401 (registers them)
