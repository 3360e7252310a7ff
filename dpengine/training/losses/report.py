"""Reading what a step returned: its loss, and the values that it reports."""

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from dpengine.errors import UsageError
from dpengine.parallel.batch.containers import entries, map_leaves
from dpengine.parallel.batch.move import detached, move
from dpengine.parallel.batch.split import Shard
from dpengine.parallel.device.resolve import CPU
from dpengine.training.losses.quantity import Quantity, Term, as_quantity

Report = dict[str, Quantity]
"""The loss and other values of one shard, by name."""

_HOW_TO_GIVE_A_LOSS = """Do one of these:
  return a loss, or a mapping with "loss", from the model's forward;
  pass loss=criterion, for (input, target) batches;
  pass step=function, where function(model, batch) returns the loss."""


def report_of(output: Any, weight: float) -> Report:
    """The quantities in a step's output. Plain numbers become means that count for `weight`.

    Logits and other large outputs are dropped here, so they never leave their device.
    """
    if type(output) is Tensor and not output.ndim:
        return {"loss": Quantity([Term("tensor", output, weight)])}
    report = {}
    for name, value in _named(output):
        if name == "loss" and isinstance(value, Tensor) and value.numel() == 1 and value.ndim:
            value = value.reshape(())
        if isinstance(value, Quantity | Real) or (isinstance(value, Tensor) and value.ndim == 0):
            quantity = as_quantity(value)
            terms = [_weighted(term, weight) for term in quantity.terms]
            report[name] = Quantity(terms, quantity.finish)
    return report


def read_training_output(keep: bool, output: Any, shard: Shard) -> tuple[Report, list[Any]]:
    """The report, and if asked to `keep` it, a list of the other outputs, moved to the host."""
    if output is None:
        return {}, [None] * keep
    report = report_of(output, shard.weight)
    _require_loss(report, output)
    if not keep:
        return report, []
    plain = map_leaves(lambda leaf: None if isinstance(leaf, Quantity) else leaf, output)
    return report, [move(detached(plain), CPU)]


def read_evaluation_output(output: Any, shard: Shard) -> Report:
    if output is None:
        return {}
    report = report_of(output, shard.weight)
    _require_scores(report, output)
    return report


def _require_loss(report: Report, output: Any) -> None:
    loss = report.get("loss")
    if loss is None:
        raise UsageError(
            f"The step function gave no loss: {_describe(output)}. {_HOW_TO_GIVE_A_LOSS}"
        )
    if loss.finish or loss.terms[0].kind == "Metric":
        raise UsageError("The loss can't be a Metric or a Sum with `finish`. Give it another name.")
    for term in loss.terms:
        if isinstance(term.value, Tensor) and term.value.numel() != 1:
            raise UsageError(
                f"A term of the loss has shape {tuple(term.value.shape)}, but must be one number. "
                "Reduce it first: dp.Mean(losses.mean(), losses.numel())."
            )


def _require_scores(report: Report, output: Any) -> None:
    if not report:
        raise UsageError(
            f"The step function gave nothing to report: {_describe(output)}. Return a loss, or a "
            "mapping of numbers, dp.Mean and dp.Sum. For the outputs themselves, use predict()."
        )


def _named(output: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    has_names = not isinstance(output, list | tuple) or hasattr(output, "_fields")
    contents = entries(output) if has_names else None
    if contents is None:
        yield prefix or "loss", output
        return
    for key, value in zip(getattr(output, "_fields", contents), contents.values(), strict=True):
        name = f"{prefix}/{key}" if prefix else str(key)
        yield from _named(value, name) if isinstance(value, Mapping) else [(name, value)]


def _weighted(term: Term, weight: float) -> Term:
    return term._replace(count=weight) if term.kind in ("tensor", "WholeBatch") else term


def _describe(output: Any) -> str:
    if isinstance(output, Tensor):
        return f"it returned a tensor of shape {tuple(output.shape)}, not a single number"
    if isinstance(output, Mapping):
        if "loss" in output:
            shape = getattr(output["loss"], "shape", None)
            found = repr(output["loss"]) if shape is None else f"of shape {tuple(shape)}"
            return f'its "loss" is {found}, not a single number'
        return f"it returned a mapping with the keys {list(output)}"
    return "it returned None" if output is None else f"it returned a {type(output).__name__}"
