"""The one-device side of `Engine.check`: the user's own model and plain autograd."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from dpengine.errors import UsageError
from dpengine.parallel.batch import clouds
from dpengine.parallel.batch.containers import leaves, map_leaves
from dpengine.parallel.batch.markers import Clouds, Shared
from dpengine.parallel.batch.move import move
from dpengine.parallel.batch.split import Shard
from dpengine.parallel.device.current import current_device
from dpengine.parallel.device.resolve import CPU
from dpengine.parallel.functional.gather import gather
from dpengine.parallel.replica.module_graph import ModuleGraph
from dpengine.parallel.replica.rollback import Rollback
from dpengine.parallel.replica.structure_guard import StructureGuard
from dpengine.parallel.threads.generators import Generators, derive_seed, same_states
from dpengine.training.losses.report import report_of
from dpengine.training.step_functions import Learner, LearnerStep

# In units of the dtype's epsilon. A sum of many terms is off by more than a single rounding.
_NUDGE = 4


def backward_alone(
    learner: Learner,
    step: LearnerStep,
    shards: Sequence[Shard],
    device: torch.device,
    place: Sequence[int],
) -> bool:
    """Leave the gradient of the shards' merged loss on the model. Returns whether it drew."""
    generators, losses, drew = Generators([device]), [], False
    with current_device(device), torch.enable_grad():
        for number, shard in enumerate(shards):
            generators.seed(derive_seed([*place, number]))
            before = generators.capture()
            output = step(learner, move(shard.batch, device))
            drew |= not same_states(before, generators.capture())
            if output is not None:
                losses.append(report_of(output, shard.weight)["loss"])
        loss = gather(losses, device).value if losses else None
        if isinstance(loss, Tensor) and loss.requires_grad:
            loss.backward()
    return drew


def nudge_weights(model: nn.Module, seed: int) -> None:
    """Change each weight at random in its last few bits, as rounding changes a layer's output."""
    generator = torch.Generator().manual_seed(seed)
    for weight, _ in Rollback(model.parameters()):  # only those that a Rollback can put back
        if weight.is_floating_point() or weight.is_complex():
            most = _NUDGE * torch.finfo(weight.dtype).eps
            shares = torch.empty(weight.shape, device=CPU).uniform_(
                -most, most, generator=generator
            )
            weight.data.addcmul_(weight.data, shares.to(weight.device, weight.dtype))


def spectral_norms(model: nn.Module) -> Iterator[nn.Module]:
    """Both of torch's versions keep their vector in a buffer whose name ends in "_u"."""
    for module in model.modules():
        if any(name.endswith("_u") for name, _ in module.named_buffers(recurse=False)):
            yield module


@contextmanager
def without_tf32() -> Iterator[None]:
    """Compute float32 with all of its 23 bits. TF32, cuDNN's default, keeps only ten."""
    backends: Any = torch.backends
    kernels = [
        backends.cuda.matmul,
        backends.mkldnn.matmul,
        backends.cudnn.conv,
        backends.cudnn.rnn,
    ]
    with ExitStack() as stack:
        for kernel in kernels:
            stack.callback(setattr, kernel, "fp32_precision", kernel.fp32_precision)
        # torch has older switches too, and refuses to read one that disagrees with the newer ones.
        # So they are set as well, unless the user's own settings already disagree.
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        for kernel in kernels:
            kernel.fp32_precision = "ieee"
        yield


@contextmanager
def without_cudnn_rnns(model: nn.Module) -> Iterator[None]:
    """cuDNN refuses the backward of an RNN in eval mode. torch's own kernels allow it."""
    was_enabled = torch.backends.cudnn.enabled
    if any(map(_is_rnn, model.modules())):
        torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


def _is_rnn(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return getattr(module, "original_name", None) in ("RNN", "LSTM", "GRU")
    return isinstance(module, nn.RNNBase)


@contextmanager
def undone(model: nn.Module) -> Iterator[None]:
    """Afterwards, the model and its gradients are as they were."""
    graph = ModuleGraph(model)
    rollback = Rollback(graph.tensors, StructureGuard(graph.private.values()))
    grads = [
        (tensor, tensor.grad, tensor.requires_grad) for tensor in graph.tensors if tensor.is_leaf
    ]
    try:
        yield
    finally:
        rollback.restore(settings_too=True)
        for tensor, grad, requires_grad in grads:
            tensor.grad, tensor.requires_grad = grad, requires_grad


def as_one(batches: Sequence[Any]) -> Any:
    """Several loader batches as one, or None where that would take padding."""
    if len(batches) == 1:
        return batches[0]
    shapes = [{x.shape[1:] for x in leaves(batch) if isinstance(x, Tensor)} for batch in batches]
    if any(own != shapes[0] for own in shapes):
        return None
    try:
        return gather([map_leaves(_marked, batch) for batch in batches], CPU)
    except UsageError:
        return None


def _marked(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    if clouds.look_like_coordinates(leaf) or clouds.look_like_one_cloud(leaf):
        return Clouds(leaf)
    return leaf if leaf.ndim else Shared(leaf)
