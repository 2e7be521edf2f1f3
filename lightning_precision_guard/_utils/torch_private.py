"""Private torch names that the core relies on, apart from the precision switches in ``_flags``.

``tests/project/test_private_names.py`` says which one an upgrade broke.
"""

import inspect
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from operator import attrgetter, itemgetter, methodcaller
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils._pytree import SUPPORTED_NODES, tree_leaves, tree_map_only

from .frames import calling_frame, module_of, nearest_frame, nearest_frame_outside

__all__ = ["tree_leaves", "tree_map_only"]

_C: Any = torch._C
_FIRST = itemgetter(0)
_SavedTensorHooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
current_node: Callable[[], Node] = _C._current_autograd_node
current_backward_id: Callable[[], int] = _C._current_graph_task_id
function_mode_count: Callable[[], int] = _C._len_torch_function_stack
function_mode_at: Callable[[int], object] = _C._get_function_stack_at
dispatch_modes: Callable[[], list[Any]] = _get_current_dispatch_mode_stack
is_transformed: Callable[[], bool] = _C._are_functorch_transforms_active
is_tracing: Callable[[], bool] = getattr(_C, "_is_tracing", bool)  # A torch without TorchScript may lack it.
norms: Callable[[list[Tensor]], list[Tensor]] = torch._foreach_norm  # type: ignore[assignment]
TENSOR_HOOKS = {name: vars(_C.TensorBase)[name] for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
GLOBAL_HOOKS = [
    hooks for name, hooks in vars(torch.nn.modules.module).items() if name.startswith("_global_") and "hooks" in name
]
SCRIPT_READERS = ("torch.jit.", "torch._jit_internal", "torch._sources")
"""The modules in which TorchScript looks at Python objects."""


def pytree_children(value: object) -> list[Any]:
    """Return the items directly inside a value whose class is registered with torch's pytrees, or else none."""
    node = SUPPORTED_NODES.get(type(value))
    if node is None:
        return []
    children, _ = node.flatten_fn(value)
    return list(children)


sequence_number: Callable[[Any], int] = methodcaller("_sequence_nr")
"""Gives the number that its thread gave an autograd node. Later nodes have higher ones."""


def graph_nodes(roots: Iterable[Any]) -> Iterator[Any]:
    """Yield each node of the autograd graph below some tensors or gradient edges, the nearest first."""
    pending: deque[Any] = deque(root.grad_fn if isinstance(root, Tensor) else root.node for root in roots)
    seen: set[Any] = {None}
    while pending:
        if (node := pending.popleft()) not in seen:
            seen.add(node)
            yield node
            pending.extend(map(_FIRST, node.next_functions))


def is_foreign_node_type(kind: type) -> bool:
    """Return whether autograd nodes of this type run a custom function, which is written in Python or in C++."""
    return issubclass(kind, BackwardCFunction) or kind.__name__ in ("CppFunction", "CopySlices")


def has_gradient_hooks(tensor: object) -> bool:
    return bool(getattr(tensor, "_backward_hooks", None))


def version(tensor: Tensor) -> int:
    """Return a tensor's count of in-place writes, or 0 for an inference tensor, which keeps no count."""
    try:
        return tensor._version
    except RuntimeError:  # `is_inference` would miss a weight that was cast in inference mode, and again outside it.
        return 0


version_of_normal_tensor: Callable[[Tensor], int] = attrgetter("_version")
"""Like :func:`version`, without a Python call. It raises for an inference tensor."""


def view_base(tensor: Tensor) -> Tensor | None:
    """Return the tensor of which this one is a view, or None."""
    return tensor._base


def after_backward(callback: Callable[[], None]) -> None:
    """Queue a callback for the end of the running backward pass. If the pass raises, torch drops it uncalled."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saved_tensor_hooks() -> _SavedTensorHooks | None:
    """Return the innermost pack and unpack hooks, as non-reentrant checkpointing sets them, or None.

    torch before 2.8 tells only whether there are any. Hooks that simply keep the tensor then stand in for them.
    """
    autograd = _C._autograd
    if hasattr(autograd, "_top_saved_tensors_default_hooks"):
        hooks: _SavedTensorHooks | None = autograd._top_saved_tensors_default_hooks(True)
        return hooks
    if not autograd._saved_tensors_hooks_is_enabled():
        return None
    try:
        autograd._saved_tensors_hooks_disable("")
    except RuntimeError:
        return Tensor.detach, Tensor.detach
    finally:
        autograd._saved_tensors_hooks_enable()
    return None


def demands_full_graph(compiler: Any) -> bool:
    """Return whether one of dynamo's contexts came from ``fullgraph=True``."""
    converter = getattr(getattr(compiler, "callback", None), "_torchdynamo_orig_callable", None)
    switches = ((compiler, "fullgraph"), (compiler, "error_on_graph_break"), (converter, "_one_graph"))
    return any(getattr(owner, name, None) is True for owner, name in switches)


def default_store() -> Any:
    """Return the key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def collective_device() -> str:
    """Return the type of device on which the default process group exchanges small values."""
    device: str = torch.distributed.distributed_c10d._get_object_coll_device()
    return device


def collectives_started() -> int:
    """Return how many collectives the default group has started, or 0 for a backend that does not count them."""
    try:
        group: Any = torch.distributed.distributed_c10d._get_default_group()
        return int(group._get_sequence_number_for_group())
    except (RuntimeError, ValueError):
        return 0


BEFORE_DDP_FORWARD = torch.nn.parallel.DistributedDataParallel, "_pre_forward"
"""The method in which DDP broadcasts the buffers."""


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's part of a ``DTensor``, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def is_freed(tensor: Tensor) -> bool:
    """Return whether a tensor's memory has been given back, as FSDP does with the weights that it has gathered."""
    is_plain = tensor.layout == torch.strided and not (tensor.is_nested or is_wrapper_subclass(type(tensor)))
    return is_plain and tensor.numel() > 0 and _C._has_storage(tensor) and tensor.untyped_storage().nbytes() == 0


def storage_key(tensor: Tensor) -> int:
    """Return a number that is the same for all views of one storage. A tensor without a storage gets its own."""
    try:
        key: int = _C._storage_id(tensor)
        return key
    except RuntimeError:
        return tensor._cdata


def set_version(tensor: Tensor, count: int) -> None:
    """Set a tensor's count of in-place writes."""
    arguments = (tensor, count) if torch.__version__ < "2.7" else ((tensor,), (count,))
    _C._autograd._unsafe_set_version_counter(*arguments)


def is_wrapper_subclass(cls: type[Tensor]) -> bool:
    """Return whether the class handles operators itself, and so keeps its data in other tensors."""
    return cls.__torch_dispatch__ is not _C._disabled_torch_dispatch_impl


@contextmanager
def plain_torch() -> Iterator[None]:
    """Turn off gradients, ``__torch_function__``, ``torch.func`` and inference mode, for the guard's own work."""
    with _C.DisableTorchFunction(), _C._DisableFuncTorch(), _C._InferenceMode(False), torch.set_grad_enabled(False):
        yield


def run_eagerly_where(is_eager: Callable[[], bool]) -> Callable[[], None]:
    """Run compiled code eagerly whenever ``is_eager()`` is true, and return the function that undoes this.

    Unlike ``set_stance("force_eager")``, it can hold for one thread alone.
    """
    stance = import_module("torch._dynamo.eval_frame").DynamoStance
    default = stance.stance
    stance.stance = property(
        lambda self: "force_eager" if is_eager() else vars(self)["stance"],
        lambda self, value: vars(self).update(stance=value),
    )
    return lambda: setattr(stance, "stance", default)


UNCACHED_METRIC = {"_computed": None}
"""The attribute values that make a torchmetrics object compute again, and not return its cached result."""


def empty_metric_state(metric: Any) -> dict[str, Any]:
    """Return the attributes that a torchmetrics object would have after ``reset``.

    ``reset`` itself is not called, as its code may change what other objects share.
    """
    states: dict[str, Any] = {
        name: default.detach().to(metric.device, copy=True) if isinstance(default, Tensor) else []
        for name, default in metric._defaults.items()
    }
    return {**states, "_update_count": 0, "_computed": None, "_forward_cache": None, "_is_synced": False}


def flatten_new_rnn_weights(roots: Iterable[torch.nn.Module]) -> None:
    """Flatten the weights of each RNN whose weights were replaced, as its next forward pass would."""
    for module in (module for root in roots for module in root.modules()):
        if isinstance(module, torch.nn.RNNBase):
            module._update_flat_weights()


def wrapped_by_transform(tensor: Tensor) -> Tensor | None:
    """Return the tensor inside a ``torch.func`` wrapper, or None. Each level has an autograd graph of its own."""
    return _C._functorch.get_unwrapped(tensor) if _C._functorch.is_functorch_wrapped_tensor(tensor) else None


def is_operator(value: object) -> bool:
    return isinstance(value, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))


def wrap_operator(operator: Any, wrapper: Callable[..., Any], undo: ExitStack) -> None:
    """Route Python's calls of one of ``torch.ops`` through ``wrapper(call, args, kwargs)``, until ``undo`` closes."""
    call = operator._op
    undo.callback(setattr, operator, "_op", call)
    operator._op = lambda *args, **kwargs: wrapper(call, args, kwargs)


def autograd_function_of(owner: object) -> type | None:
    """Return the custom autograd function that ``owner`` is, or whose backward node it is, or None."""
    if isinstance(owner, torch.autograd.function.BackwardCFunction):
        function: type = owner._forward_cls  # type: ignore[attr-defined]
        return function
    return owner if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) else None


def has_compiled_code() -> bool:
    """Return whether dynamo has compiled anything since its last reset, without its slow import."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return frames is not None and bool(frames.output_codes.seen)


def unhooked_step(optimizer: Any) -> Callable[..., Any]:
    """Return an optimizer's own ``step``, without the hooks of torch, a scheduler or the user."""
    step = type(optimizer).step
    return MethodType(step.__wrapped__ if getattr(step, "hooked", False) else step, optimizer)


def turns_gradients_off(function: Any) -> bool:
    """Return whether a function's outermost decorator is ``no_grad`` or ``inference_mode``."""
    home = getattr(function, "__globals__", {}).get("__name__")  # Newer releases rename the wrapper's code.
    if home != "torch.utils._contextlib" or inspect.isgeneratorfunction(function):
        return False
    contexts = (getattr(cell.cell_contents, "__self__", None) for cell in function.__closure__ or ())
    return any(type(one) is torch.no_grad or (type(one) is torch.inference_mode and one.mode) for one in contexts)


def is_asked_for_file() -> bool:
    """Return whether dynamo is looking up a callable's file. torch 2.9 cannot export a ``forward`` that has none."""
    # The search starts above the attribute that is being read. torch.package wraps `inspect.getfile`.
    caller = nearest_frame_outside(("inspect", "torch.package."), start=calling_frame(2))
    return caller is not None and module_of(caller) == "torch._dynamo.utils" and caller.f_code.co_name == "getfile"


def keep_weights_as_attributes() -> None:
    """Make dynamo treat weights as module attributes for the rest of the frame that it is tracing.

    Old releases make graph inputs of the weights of a root whose ``forward`` is on the instance. Export refuses them.
    """
    config = torch._dynamo.config
    if torch.__version__ >= "2.13" or getattr(config, "install_free_tensors", False):
        return
    if config.inline_inbuilt_nn_modules:
        tracer = import_module("torch._dynamo.symbolic_convert").InstructionTranslator.current_tx()
        tracer.output.add_cleanup_hook(lambda: setattr(config, "inline_inbuilt_nn_modules", True))
        config.inline_inbuilt_nn_modules = False


def script_starts() -> list[tuple[Any, str]]:
    """Return ``(module, name)`` for the functions in which ``jit.script`` and ``jit.trace`` read source, if present."""
    slots = (
        (sys.modules.get("torch.jit._script"), "_script_impl"),
        (sys.modules.get("torch.jit._trace"), "make_module"),
    )
    return [(owner, name) for owner, name in slots if hasattr(owner, name)]


def script_scope(function: Any) -> dict[str, Any]:
    """Return the names, with their values, that TorchScript lets a function's source use."""
    return torch._jit_internal.get_closure(function) if hasattr(function, "__globals__") else {}


def script_name(function: Any) -> str:
    """Return the name under which TorchScript keeps a method's overloads."""
    return torch._jit_internal._qualified_name(function)


def is_script_entry(method: object) -> bool:
    """Return whether a method is decorated with ``@torch.jit.export``."""
    return type(method) is FunctionType and str(vars(method).get("_torchscript_modifier")).startswith("export")


def has_script_stub(method: object) -> bool:
    """Return whether the running ``jit.trace`` has already listed this method.

    It can meet a method twice, as ``dir(module)`` repeats the names that are on the instance.
    """
    listing = nearest_frame(lambda frame: frame.f_code.co_name == "make_stubs_from_exported_methods")
    return listing is not None and any(stub.original_method is method for stub in listing.f_locals["stubs"])


def scripted_from(function: object) -> Callable[..., Any] | None:
    """Return the Python function behind a ``ScriptFunction``, or None."""
    return getattr(function, "_torchdynamo_inline", None)


def copy_script_function(function: Any) -> Callable[..., Any]:
    """Return a function that runs a ``ScriptFunction``'s code, but leaves its executor as it is."""
    duplicate = _C._create_function_from_graph(function.name, function.inlined_graph)

    def call(*args: Any, **kwargs: Any) -> Any:
        # A graph has neither the arguments' names nor their defaults.
        remaining = function.schema.arguments[len(args) :]
        return duplicate(*args, *(kwargs.get(argument.name, argument.default_value) for argument in remaining))

    return call


def forget_scripted(value: object) -> None:
    """Have TorchScript compile a function or a model anew the next time."""
    if isinstance(value, FunctionType):
        vars(value)["__disable_jit_function_caching__"] = True
    for module in value.modules() if isinstance(value, torch.nn.Module) else ():
        torch.jit._recursive.concrete_type_store.type_store.pop(type(module), None)


APPLY_IS_BUILTIN = inspect.isbuiltin(torch.autograd.Function.apply)
"""Whether a custom autograd function is applied with no Python code of torch's, as in newer releases."""
CUSTOM_FUNCTION_BASE: Any = (
    torch.autograd.Function if APPLY_IS_BUILTIN else torch.autograd.function._SingleLevelFunction
)
"""The class whose ``apply`` every custom autograd function inherits or calls."""


def compiled_module_class() -> type:
    """Return the class of what ``torch.compile`` makes of a module."""
    from torch._dynamo.eval_frame import OptimizedModule

    return OptimizedModule


def has_scripted_state(module: Any) -> bool:
    """Return whether a TorchScript module assigns an attribute, or reads a list or a dict that it may change."""
    graphs = (str(module._c._get_method(name).inlined_graph) for name in module._c._method_names())
    return any(re.search(r"prim::SetAttr|(\[\]|Dict\(.*\)) = prim::GetAttr", graph) for graph in graphs)


def buffers_of(module: torch.nn.Module) -> dict[str, Tensor | None]:
    """Return the dict in which a module keeps its own buffers."""
    return module._buffers


def insert_outermost_function_mode(mode: object) -> None:
    """Put a mode under the open function modes, so that their blocks may end before it does.

    torch insists that the mode of ``set_default_device`` stays at the very bottom. That of a ``with torch.device``
    block is like any other, and lacks ``old_device``.
    """
    open_modes = _pop_function_modes()
    has_default_device = bool(open_modes) and hasattr(open_modes[0], "old_device")
    open_modes.insert(int(has_default_device), mode)
    for open_mode in open_modes:
        _C._push_on_torch_function_stack(open_mode)


def remove_function_mode(mode: object) -> bool:
    """Take a mode off the stack of function modes, wherever it lies, and return whether it was there."""
    open_modes = _pop_function_modes()
    for open_mode in open_modes:
        if open_mode is not mode:
            _C._push_on_torch_function_stack(open_mode)
    return any(open_mode is mode for open_mode in open_modes)


def _pop_function_modes() -> list[Any]:
    """Empty the stack of function modes, and return them with the outermost first."""
    return [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())][::-1]


def without_compile(module: torch.nn.Module) -> torch.nn.Module:
    """Return the module inside the wrapper of ``torch.compile``, or any other module itself."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner
