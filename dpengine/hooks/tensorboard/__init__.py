"""The `TensorBoard` hook, and the event files that it writes."""

from dpengine.hooks.tensorboard.hook import TensorBoard

__all__ = ["TensorBoard"]
