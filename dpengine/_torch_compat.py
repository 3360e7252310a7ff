"""Every private name of torch that dpengine uses.

They were checked on torch 2.11, 2.13 and 2.14. When a new torch breaks something, look here first.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from inspect import getclosurevars
from itertools import islice, product
from operator import attrgetter
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn, overrides
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.autograd import forward_ad
from torch.jit._recursive import wrap_cpp_module
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.utils import parametrize
from torch.utils import _python_dispatch, checkpoint

_C: Any = torch._C

# Lists of tensors. These launch one kernel for many tensors if their dtypes and strides match.

foreach_add_: Callable[..., Any] = torch._foreach_add_
foreach_copy_: Callable[..., Any] = torch._foreach_copy_
foreach_div_: Callable[..., Any] = torch._foreach_div_
foreach_mul_: Callable[..., Any] = torch._foreach_mul_
foreach_zero_: Callable[..., Any] = torch._foreach_zero_
flatten_dense_tensors: Callable[[Sequence[Tensor]], Tensor] = _flatten_dense_tensors
unflatten_dense_tensors: Callable[..., Sequence[Tensor]] = _unflatten_dense_tensors

# Tensors and their storage

storage_address: Callable[[Tensor], int] = _C._storage_address
make_subclass: Callable[..., Any] = Tensor._make_subclass
version: Callable[[Tensor], int] = attrgetter("_version")
"""It rises with each in-place operation, except those through `.data`."""


def storage_use_count(tensor: Tensor) -> int:
    return int(_C._storage_Use_Count(storage_address(tensor)))


def is_plain_subclass(tensor: Tensor) -> bool:
    """One that holds its own values, and doesn't wrap other tensors. Parameters don't count."""
    cls = type(tensor)
    wraps = cls.__torch_dispatch__ is not Tensor.__torch_dispatch__
    return cls is not Tensor and not wraps and not isinstance(tensor, nn.Parameter)


def uncoalesced_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A sparse tensor's indices and values."""
    return tensor._indices(), tensor._values()


def gradient_hook_tables(tensors: Sequence[Tensor]) -> list[tuple[Tensor, dict[int, Any]]]:
    """The tables of gradient hooks that are not empty, each with its tensor."""
    return [
        (x, table)
        for x in tensors
        if x._backward_hooks or x._post_accumulate_grad_hooks
        for table in (x._backward_hooks, x._post_accumulate_grad_hooks)
        if table
    ]


def is_in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def is_in_function_forward() -> bool:
    """Whether this runs inside an autograd Function's forward, which turns forward mode off."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def wrap_checkpoint_recomputations(wrapper: type[Any]) -> list[Any]:
    """Wrap, once, the function that recomputes each non-reentrant checkpoint that is running."""
    wrappers = []
    with ExitStack() as stack:
        while hooks := saved_tensor_hooks():  # only the innermost can be read
            _C._autograd._pop_saved_tensors_default_hooks()
            stack.callback(_C._autograd._push_saved_tensors_default_hooks, *hooks)
            if getattr(hooks[0], "__qualname__", "").startswith("_checkpoint_hook."):
                frame = getclosurevars(hooks[0]).nonlocals["frame"]
                if not isinstance(frame.recompute_fn, wrapper):
                    frame.recompute_fn = wrapper(frame.recompute_fn)
                wrappers.append(frame.recompute_fn)
    return wrappers


# Modules

BatchNorm, NormBase = _BatchNorm, _NormBase
HOOK_TABLES = [name for name in vars(nn.Module()) if name.endswith("_hooks")]


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def forward_hooks(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def backward_hooks(module: nn.Module) -> list[Any]:
    return [*module._backward_pre_hooks.values(), *module._backward_hooks.values()]


def keep_alive_for_backward_hooks(module: nn.Module) -> None:
    """A backward hook of the old kind holds its module only weakly, and fails once that is gone."""
    if module._is_full_backward_hook is False:
        for key, hook in module._backward_hooks.items():
            module._backward_hooks[key] = lambda *args, hook=hook, _=module: hook(*args)


def set_batch_shape(distribution: Any, shape: Sequence[int]) -> None:
    distribution._batch_shape = torch.Size(shape)


def set_rnn_weights(rnn: nn.RNNBase, weights: list[Tensor]) -> None:
    """Make these the first weights of the RNN, and drop the others."""
    vars(rnn).update(
        _flat_weights=weights, _flat_weights_names=rnn._flat_weights_names[: len(weights)]
    )


# TorchScript keeps a module's attributes in a C++ object.

CppModule = _C.ScriptModule
from_cpp_module: Callable[[Any], Any] = wrap_cpp_module


def cpp_module(module: torch.jit.ScriptModule) -> Any:
    return module._c


def script_attributes(module: torch.jit.ScriptModule) -> list[tuple[str, Any]]:
    """Those of the module and all modules inside it, by dotted path, parents first."""
    return list(_C._jit_debug_module_iterators(module._c)["named_attributes_r"])


# torch.compile

COMPILER_PACKAGES = ("torch._dynamo.", "torch._inductor.")


def is_compiled(function: object) -> bool:
    marks = vars(function) if isinstance(function, FunctionType) else {}
    return "_torchdynamo_orig_callable" in marks and not marks.get("_torchdynamo_disable")


def has_default_compile_stance() -> bool:
    from torch._dynamo import eval_frame  # slow to import, but a compiled model has done so

    stance = eval_frame._stance
    return stance.stance == "default" and stance.backend is None


def recompile_limits_times(factor: int) -> Any:
    """A context manager that multiplies the number of times that a function may be compiled."""
    config: Any = torch._dynamo.config
    names = ("recompile_limit", "accumulated_recompile_limit")
    return config.patch({name: getattr(config, name) * factor for name in names})


def prepare_compiler() -> None:
    """Call it on a thread that outlives those that will compile.

    Without a GPU, older torches give the whole process a stand-in for CUDA that belongs to the
    first thread to compile. Once that thread has ended, the next compilation crashes.
    """
    if torch.__version__ < "2.13" and not torch.cuda.is_available():
        _C._ensureCUDADeviceGuardSet()


# State that torch keeps for each thread


def saved_tensor_hooks() -> Any:
    """The pack and unpack hooks that are in force, or None."""
    return _C._autograd._top_saved_tensors_default_hooks(True)


def current_modes() -> tuple[list[Any], list[Any]]:
    """The function modes, among them the default device, and the dispatch modes."""
    functions = overrides._get_current_function_mode_stack()
    return functions, _python_dispatch._get_current_dispatch_mode_stack()


@contextmanager
def pushed_modes(functions: Sequence[Any], dispatches: Sequence[Any]) -> Iterator[None]:
    """Apply another thread's modes without entering them a second time."""
    with ExitStack() as stack:
        for mode in functions:
            overrides._push_mode(mode)
            stack.callback(overrides._pop_mode)
        for mode in dispatches:
            _python_dispatch._push_mode(mode)
            stack.callback(_python_dispatch._pop_mode, getattr(mode, "_dispatch_key", None))
        yield


# State that torch keeps for the whole process

_FLAGS = """
    sdp_priority_order math_sdp_allow_fp16_bf16_reduction cudnn_enabled cudnn_benchmark
    cudnn_deterministic mkldnn_enabled mkldnn_deterministic nnpack_enabled miopen_immediate
    cublas_allow_fp16_reduced_precision_reduction cublas_allow_bf16_reduced_precision_reduction
    cublas_allow_fp16_accumulation deterministic_fill_uninitialized_memory onednn_allow_tf32
"""
_ATTENTION_BACK_ENDS = ("flash", "mem_efficient", "math", "cudnn", "overrideable")

Switch = tuple[Callable[[], Any], Callable[[Any], object]]


def process_wide_switches() -> Iterator[Switch]:
    """For each that this torch has, the function that reads it, and the one that sets it."""
    names = [(f"_get_{name}", f"_set_{name}") for name in _FLAGS.split()]
    names += [(f"_get_{x}_sdp_enabled", f"_set_sdp_use_{x}") for x in _ATTENTION_BACK_ENDS]
    names += [("_check_sparse_tensor_invariants", "_set_check_sparse_tensor_invariants")]
    names += [("_jit_texpr_fuser_enabled", "_jit_set_texpr_fuser_enabled")]
    names += [(f"_jit_can_fuse_on_{x}", f"_jit_override_can_fuse_on_{x}") for x in ("cpu", "gpu")]
    for getter, setter in names:
        if hasattr(_C, getter):
            yield getattr(_C, getter), partial(_set_unpacked, getattr(_C, setter))
    get, set_ = _C._get_fp32_precision_getter, _C._set_fp32_precision_setter
    for place in [
        ("generic", "all"),
        *product(("cuda", "mkldnn"), ("all", "matmul", "conv", "rnn")),
    ]:
        yield partial(get, *place), partial(set_, *place)
    yield torch.get_default_dtype, torch.set_default_dtype
    yield torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode
    yield torch.is_anomaly_enabled, torch.set_anomaly_enabled
    for module, name in [
        (forward_ad, "_current_level"),
        (parametrize, "_cache_enabled"),
        (checkpoint, "_enable_checkpoint_early_stop"),
        (checkpoint, "_checkpoint_debug_enabled"),
        (torch.backends.mha, "_is_fastpath_enabled"),
        (vars(torch.backends.opt_einsum)["m"], "enabled"),
        (vars(torch.backends.opt_einsum)["m"], "strategy"),
    ]:
        yield partial(getattr, module, name, None), partial(setattr, module, name)


def _set_unpacked(set_: Callable[..., object], value: Any) -> None:
    set_(*value) if isinstance(value, tuple) else set_(value)


# Devices and kernels


def has_cuda_context(index: int) -> bool:
    return bool(_C._cuda_hasPrimaryContext(index))


def end_allocating_to_pool(device: torch.device, pool: Any) -> None:
    """After a capture has failed, and may or may not have done this itself."""
    with suppress(RuntimeError):
        _C._cuda_endAllocateToPool(device.index, pool)


def cpu_has_bf16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported())


def has_onednn_linear() -> bool:
    return hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return product


# Optimizers, loaders, the profiler and torch.distributed

LOADER_ITERATOR = "_iterator"
"""The attribute in which a DataLoader with persistent workers keeps them."""


def base_seed(loader_iterator: object) -> int:
    """The seed that a DataLoader drew for this epoch."""
    return int(getattr(loader_iterator, "_base_seed", 0))


def skip_indices(loader_iterator: Any, batches: int) -> None:
    """Move a DataLoader without workers forward, by drawing from its sampler alone."""
    deque(islice(loader_iterator._sampler_iter, batches), maxlen=0)


def mark_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """A scheduler warns if it is stepped before its optimizer ever was."""
    vars(optimizer)["_opt_called"] = True


def profile_all_threads() -> Any:
    return _C._profiler._ExperimentalConfig(profile_all_threads=True)


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()
