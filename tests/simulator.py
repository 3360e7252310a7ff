"""Three simulated accelerators, sim:0 to sim:2, that hold real values on the CPU.

They stand for accelerators other than CUDA, such as Apple's. They refuse operands from another
device, and any copy that doesn't wait.
An exception inside their backward aborts the process, in torch's device guard for Python back ends.
Installing them can't be undone, so they run in a process of their own: `pytest --simulated`.
"""

import threading
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
COUNT = 3

touched = set()
peer_fault = None
"""If set, called with whatever one device copies from another, to spoil it."""
_thread = threading.local()
_generators = [torch.Generator() for _ in range(COUNT)]


def _with_index(device):
    return torch.device("sim", Backend.current_device()) if device.index is None else device


class SimTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host, device):
        touched.add(device.index)
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=device
        )
        tensor.host = host
        return tensor

    def __repr__(self):
        return f"SimTensor({self.host}, {self.device})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        source = next(x.device for x in tensors if isinstance(x, SimTensor))
        target = kwargs.get("device") or source
        target = _with_index(target) if target.type == "sim" else target
        is_peer_copy = False
        if func is aten.copy_.default:
            is_peer_copy = _check_copy(args[1], args[0].device, args[2:] == (True,))
        elif func is aten._to_copy.default:
            is_peer_copy = _check_copy(args[0], target, kwargs.get("non_blocking", False))
        else:
            _require_one_device(func, tensors)

        host_args, host_kwargs = tree_map_only(SimTensor, lambda x: x.host, (args, dict(kwargs)))
        if "device" in host_kwargs:
            host_kwargs["device"] = torch.device("cpu")
        if any(argument.name == "generator" for argument in func._schema.arguments):
            host_kwargs["generator"] = kwargs.get("generator") or _generators[source.index]
        if func is aten.native_dropout.default:
            result = _dropout(*host_args, _generators[source.index])
        else:
            result = func(*host_args, **host_kwargs)
        if is_peer_copy and peer_fault:
            peer_fault(result)
        if result is None or target.type == "cpu":
            return result
        if func is aten.copy_.default:
            return args[0]
        result = tree_map_only(torch.Tensor, lambda x: SimTensor(x, target), result)
        return return_and_correct_aliasing(func, args, kwargs, result)


def _dropout(x, p, train, generator):
    """The fused kernel takes no generator, and on the CPU would draw from the host's."""
    kept = torch.rand(x.shape, generator=generator) >= p
    return x * kept / (1 - p), kept


def _check_copy(tensor, target, non_blocking):
    """Whether it is one between two simulated devices."""
    crosses = tensor.device != target
    assert not (crosses and non_blocking), "the host could reuse or read this memory too early"
    return crosses and tensor.device.type == target.type


def _require_one_device(func, tensors):
    devices = {x.device for x in tensors if x.ndim or isinstance(x, SimTensor)}
    if len(devices) > 1:
        raise RuntimeError(f"{func} expected all tensors on one device, but got {devices}")


class Backend:
    """What `torch.cuda` is to GPUs."""

    is_available = is_initialized = staticmethod(lambda: True)
    _initialized = True
    _is_in_bad_fork = staticmethod(lambda: False)
    device_count = staticmethod(lambda: COUNT)
    current_device = staticmethod(lambda: getattr(_thread, "device", 0))
    current_stream = staticmethod(lambda device: getattr(_thread, "stream", "default"))
    default_stream = staticmethod(lambda device: "default")
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])
    manual_seed = staticmethod(lambda seed: _generators[Backend.current_device()].manual_seed(seed))
    manual_seed_all = staticmethod(lambda seed: [each.manual_seed(seed) for each in _generators])
    get_rng_state = staticmethod(lambda device=None: _generator(device).get_state())
    set_rng_state = staticmethod(lambda state, device=None: _generator(device).set_state(state))
    device = staticmethod(lambda device: _current("device", getattr(device, "index", device), 0))
    stream = staticmethod(lambda stream: _current("stream", stream, "default"))


def _generator(device):
    index = getattr(device, "index", device)
    return _generators[Backend.current_device() if index is None else index]


@contextmanager
def _current(name, value, default):
    before = getattr(_thread, name, default)
    setattr(_thread, name, value)
    try:
        yield
    finally:
        setattr(_thread, name, before)


def install():
    _setup_privateuseone_for_python_backend("sim", Backend())
    # Otherwise Module.to would replace parameters, which it doesn't between the CPU and a GPU.
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.nn.Module.to = _unless_already_there(torch.nn.Module.to)
    # Autograd makes a queue for sim:0 alone, so a joint backward has to stay on its caller.
    torch.autograd.set_multithreading_enabled(False)
    install.library = library = torch.library.Library("aten", "IMPL")
    factories = [aten.empty_strided.default, aten.empty.memory_format, aten.arange.default]
    for factory in [*factories, aten.arange.start, aten.arange.start_step]:

        def make(*args, device, factory=factory, **kwargs):
            return SimTensor(factory(*args, device="cpu", **kwargs), _with_index(device))

        library.impl(factory, make, "PrivateUse1")
    library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")


def _unless_already_there(to):
    """Swapping fails for weights that something else refers to, even if nothing would move."""

    def wrapped(module, target):
        is_there = all(x.device == target for x in (*module.parameters(), *module.buffers()))
        return module if is_there else to(module, target)

    return wrapped


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    """Off the CPU, nn.LSTM calls this kernel, which the CPU lacks."""
    gates = input_gates + hidden_gates + input_bias + hidden_bias
    admit, forget, candidate, emit = gates.chunk(4, dim=1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates
