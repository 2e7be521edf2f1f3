"""One case for each private name of torch and Lightning, so that a failure says which one an upgrade broke."""

import ast
import inspect
import operator
import re
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed.fsdp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torchmetrics import MeanMetric

import lightning_precision_guard
from lightning_precision_guard._adapters import lightning_private
from lightning_precision_guard._replay.sharding import fsdp1, fsdp2
from lightning_precision_guard._utils import dispatcher, torch_private
from tests.helpers import Healthy, make_trainer, needs_torchscript

TORCH = """_C._get_float32_matmul_precision _C._set_float32_matmul_precision _C._get_cudnn_allow_tf32
_C._set_cudnn_allow_tf32 _C._set_cublas_allow_tf32 _C._is_any_autocast_enabled _C._autograd._get_sequence_nr
_C._current_autograd_node _C._current_graph_task_id _C._len_torch_function_stack _C._get_function_stack_at
_C._functorch.get_unwrapped _C._functorch.is_functorch_wrapped_tensor ops.aten.mm._op
_dynamo.convert_frame.output_codes.seen _foreach_norm
autograd.Variable._execution_engine.queue_callback Tensor._version Tensor._base UntypedStorage._cdata
ops.aten.add_.Tensor._schema utils._python_dispatch.TorchDispatchMode utils._pytree.tree_map_only
distributed.distributed_c10d._get_default_store distributed.fsdp.FSDPModule._get_fsdp_state
_C._are_functorch_transforms_active utils._python_dispatch._get_current_dispatch_mode_stack _C._storage_id
_C._autograd._unsafe_set_version_counter _C._InferenceMode _C._DisableFuncTorch _C._disabled_torch_dispatch_impl
_C._set_default_dtype _dynamo.eval_frame.DynamoStance.stance serialization._open_zipfile_writer Tensor._backward_hooks
Tensor._post_accumulate_grad_hooks autograd._engine_run_backward autograd._is_checkpoint_valid
nn.RNNBase._update_flat_weights nn.RNNBase.check_input.__code__ nn.Module._call_impl autograd.forward_ad._current_level
_C.DisableTorchFunction _C._to_dlpack _C._autograd._enable_profiler _C._autograd._saved_tensors_hooks_is_enabled
_C._autograd._saved_tensors_hooks_disable _C._autograd._saved_tensors_hooks_enable _C.TensorBase Tensor._cdata
_ops.OpOverload _ops.OpOverloadPacket utils._pytree.tree_leaves autograd.function.BackwardCFunction
distributed.distributed_c10d._get_default_group distributed.ProcessGroup._get_sequence_number_for_group
nn.parallel.DistributedDataParallel._pre_forward
_C._dispatch_keyset_full_after _C._should_allow_numbers_as_tensors _C._dispatch_has_kernel _C._dispatch_keys
_C._dispatch_has_kernel_for_dispatch_key _C._dispatch_tls_local_include_set _C._dispatch_tls_local_exclude_set
_C._parse_dispatch_key ops.aten.mm.default._defined_in_python ops.aten.mm.default._op_dk library.Library._destroy
_subclasses.fake_tensor.FakeTensor _subclasses.functional_tensor.FunctionalTensor ops.aten._safe_softmax
ops.aten._softmax_backward_data _C._DisableTorchDispatch _C._ForceDispatchKeyGuard _C._RestorePythonTLSSnapshot
_dynamo.utils.getfile autograd.function._SingleLevelFunction _dynamo.eval_frame.OptimizedModule
_C._push_on_torch_function_stack _C._pop_torch_function_stack _C._EnableTorchFunction
_C._has_storage distributed.distributed_c10d._get_object_coll_device"""
TORCHSCRIPT = """_C._is_tracing _jit_internal.get_closure _jit_internal._qualified_name _sources.parse_def
jit._script._script_impl jit._trace.make_module jit._recursive.concrete_type_store.type_store
_C.ScriptModule._get_method _C.ScriptModule._method_names _C._create_function_from_graph"""
FSDP2 = {
    "state": """_training_state.IDLE _state_ctx.iter_forward_root _state_ctx.post_backward_final_callback_queued
    _state_ctx.is_last_backward _comm_ctx _mp_policy.param_dtype""",
    "group": """_training_state.IDLE _sharded_state.SHARDED _post_forward_indices _all_gather_result _init_mp_dtypes
    _partial_reduce_output _all_reduce_hook _all_reduce_hook_stream _register_state_dict_hooks comm_ctx
    reduce_grads all_reduce_grads reshard_after_backward""",
    "parameter": """sharded_param._local_tensor _sharded_param_data to_sharded_dtensor _module_info.param_name
    _setattr_on_modules sharded_state.SHARDED all_gather_outputs _unsharded_inner_tensors unsharded_accumulated_grad
    _unsharded_param mp_policy""",
}
FSDP1 = """_exec_order_data _free_event_queue training_state.IDLE _post_backward_callback_queued _comm_hook
_sync_gradients _handle._training_state.IDLE _handle._prefetched _handle._needs_pre_backward_unshard
_handle._has_optim_in_backward _handle._orig_param_dtype _handle._keep_low_precision_grads _handle._use_orig_params
_handle._init_param_reduce_dtypes _handle.init_flat_param_attributes _handle._use_sharded_views _flat_param
_handle._ran_pre_backward_hook _flat_param._local_shard _flat_param._param_infos _flat_param._shared_param_infos
_flat_param._params _flat_param._shared_params _flat_param._tensors _flat_param._is_flat_param
_flat_param._post_backward_called _flat_param._post_backward_hook_state"""
# FSDP1 sets these only during a backward pass, under torch.compile or with offloading.
FSDP1_AT_TIMES = "_saved_grad_shard _post_backward_hook_handle _cpu_grad"
TRAINER = """_run_stage _teardown _logger_connector._callback_metrics
fit_loop.epoch_loop._batches_that_stepped _checkpoint_connector._loaded_checkpoint _checkpoint_connector.resume_end
_logger_connector.epoch_end_reached _callback_connector.trainer _callback_connector._reorder_callbacks
strategy._forward_redirection"""
FABRIC = """_precision _connector._precision_instance _connector._precision_input
_connector._check_and_init_precision _models_setup"""
FABRIC_MODULE = """_original_module _forward_module _strategy _register_backward_hook mark_forward_method
_fabric_module_initialized"""
# Only some releases of torch have these, so their cases test the functions that look for them.
OPTIONAL = "_top_saved_tensors_default_hooks _torchdynamo_orig_callable _one_graph"
FSDP2_OF_NEWEST_TORCH = "_partial_reduce_output_layout _post_backward_pending manual_backward_finalization_active"

OWNERS = {
    "torch": (lambda: torch, TORCH),
    "Module": (nn.Module, "_modules _parameters _buffers _forward_hooks _forward_pre_hooks"),
    "Metric": (MeanMetric, "_defaults _update_count _computed _forward_cache _is_synced"),
    "Trainer": (make_trainer, TRAINER),
    "Fabric": (lambda: L.Fabric(accelerator="cpu"), FABRIC),
    "_FabricModule": (lambda: L.Fabric(accelerator="cpu").setup(Healthy()), FABRIC_MODULE),
}

_groups = []
"""Kept alive, as freeing a gloo group right after its work can deadlock in torch 2.6."""


@pytest.fixture
def group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    _groups.append(torch.distributed.group.WORLD)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture
def sharded(group):
    """An FSDP2 module after its first forward pass."""
    if torch.__version__ < "2.9":
        pytest.skip("FSDP2 runs on a CPU only in newer torch")
    module = torch.distributed.fsdp.fully_shard(nn.Sequential(nn.Linear(2, 2)), mesh=init_device_mesh("cpu", (1,)))
    module(torch.ones(2, 2))
    return module


def assert_has(holder, name):
    path, _, last = name.rpartition(".")
    assert hasattr(operator.attrgetter(path)(holder) if path else holder, last)


@pytest.mark.parametrize(("owner", "name"), [(owner, name) for owner in OWNERS for name in OWNERS[owner][1].split()])
def test_name_exists(owner, name):
    assert_has(OWNERS[owner][0](), name)


@needs_torchscript
@pytest.mark.parametrize("name", TORCHSCRIPT.split())
def test_name_of_torchscript_exists(name):
    assert_has(torch, name)


@pytest.mark.parametrize(("owner", "name"), [(owner, name) for owner in FSDP2 for name in FSDP2[owner].split()])
def test_name_of_fsdp2_exists(owner, name, sharded):
    state = sharded._get_fsdp_state()
    (parameters,) = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    assert_has({"state": state, "group": parameters, "parameter": parameters.fsdp_params[0]}[owner], name)


@pytest.mark.filterwarnings("ignore:FSDP is switching to use `NO_SHARD`")
@pytest.mark.parametrize("name", FSDP1.split())
def test_name_of_fsdp1_exists(name, group):
    if torch.__version__ < "2.9":
        pytest.skip("FSDP1 runs on a CPU only in newer torch")
    wrapper = torch.distributed.fsdp.FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu"))
    wrapper(torch.ones(2, 2))
    assert_has(wrapper, name)


@pytest.mark.parametrize("name", FSDP1_AT_TIMES.split())
def test_name_is_in_the_source_of_fsdp1(name):
    assert name in inspect.getsource(torch.distributed.fsdp._runtime_utils)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="older releases do without these")
@pytest.mark.parametrize("name", FSDP2_OF_NEWEST_TORCH.split())
def test_name_of_the_newest_fsdp2_exists(name, sharded):
    state = sharded._get_fsdp_state()
    assert hasattr(state._state_ctx, name) or hasattr(state._fsdp_param_groups[0], name)


def names_in_code(path):
    """Returns the attributes that a file reads, what it imports and its strings, without docstrings and comments."""
    nodes = list(ast.walk(ast.parse(Path(path).read_text(encoding="utf-8"))))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    attributes = {
        node.attr for node in nodes if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != "self"
    }
    imports = {node.name for node in nodes if isinstance(node, ast.alias)}
    constants = {node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings}
    return attributes, imports, {value for value in constants if isinstance(value, str)}


def private(names):
    return {name for name in names if re.fullmatch(r"_[a-zA-Z]\w*[^\W_]", name)}


def words(texts):
    return set(re.findall(r"\w+", " ".join(texts)))


@pytest.mark.parametrize(
    "module", [torch_private, dispatcher, lightning_private, fsdp1, fsdp2], ids=lambda module: module.__name__
)
def test_each_private_name_has_a_case(module):
    attributes, _, strings = names_in_code(module.__file__)
    tested_attributes, _, tested_strings = names_in_code(__file__)
    assert private(attributes | strings) - tested_attributes - words(tested_strings) == set()


def test_each_listed_name_is_still_used():
    used = set()
    for path in Path(lightning_precision_guard.__file__).parent.rglob("*.py"):
        attributes, imports, strings = names_in_code(path)
        used |= attributes | imports | words(strings)
    lists = [
        TORCHSCRIPT,
        *FSDP2.values(),
        FSDP1,
        FSDP1_AT_TIMES,
        FSDP2_OF_NEWEST_TORCH,
        OPTIONAL,
        *(names for _, names in OWNERS.values()),
    ]
    listed = {path.rpartition(".")[2] for names in lists for path in names.split()}
    assert private(listed) - used == set()


def test_the_module_inside_compile_is_found():
    """By its name, ``_orig_mod``."""
    module = nn.Sequential()
    assert torch.compile(module)._orig_mod is torch_private.without_compile(torch.compile(module)) is module


def test_node_numbers_follow_the_counter():
    first = torch_private.next_sequence_number()
    node = torch.ones(1, requires_grad=True).exp().grad_fn
    assert torch_private.sequence_number(node) == node._sequence_nr() == first


def test_saved_tensor_hooks_can_be_seen():
    """By ``_top_saved_tensors_default_hooks``, where torch has it."""
    assert torch_private.saved_tensor_hooks() is None
    with torch.autograd.graph.save_on_cpu():
        assert torch_private.saved_tensor_hooks() is not None


@pytest.mark.parametrize("fullgraph", [False, True])
def test_dynamo_tells_of_fullgraph(fullgraph):
    """Older releases tell it by ``_torchdynamo_orig_callable`` and its ``_one_graph``."""
    compiled = torch.compile(torch.nn.Linear(1, 1), backend="eager", fullgraph=fullgraph)
    assert torch_private.demands_full_graph(compiled.dynamo_ctx) == fullgraph


def test_dynamo_inlines_what_torchdynamo_inline_names():
    def wrapper(x):
        return x

    wrapper._torchdynamo_inline = lambda x: x + 1
    assert torch.compile(lambda x: wrapper(x), backend="eager", fullgraph=True)(torch.zeros(())) == 1


@pytest.mark.skipif(torch.__version__ >= "2.13", reason="only older releases need these")
@pytest.mark.parametrize(
    "name",
    [
        "config.inline_inbuilt_nn_modules",
        "symbolic_convert.InstructionTranslator.current_tx",
        "output_graph.OutputGraph.add_cleanup_hook",
    ],
)
def test_name_of_older_dynamo_exists(name):
    assert_has(torch._dynamo, name)


def test_a_backward_node_knows_its_function():
    class Same(torch.autograd.Function):
        forward = backward = staticmethod(lambda context, x: x.clone())

    assert Same.apply(torch.ones(1, requires_grad=True)).grad_fn._forward_cls is Same


def test_an_optimizer_says_that_its_step_is_hooked():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    optimizer.register_step_pre_hook(lambda *args: pytest.fail("a hook ran"))
    torch_private.unhooked_step(optimizer)()


@pytest.mark.parametrize("decorator", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_gradient_decorator_shows_its_context(decorator):
    assert torch_private.turns_gradients_off(decorator()(lambda: None)) == (decorator is not torch.enable_grad)


def test_the_default_group_counts_its_collectives(group):
    before = torch_private.collectives_started()
    torch.distributed.all_reduce(torch.ones(1))
    assert torch_private.collectives_started() == before + 1


def test_ddp_broadcasts_its_buffers_in_pre_forward(group):
    ddp, before_forward = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(2)), torch_private.BEFORE_DDP_FORWARD
    for is_due in (True, False):
        ddp.require_forward_param_sync, before = is_due, torch_private.collectives_started()
        getattr(*before_forward)(ddp, torch.ones(2, 2))
        assert (torch_private.collectives_started() > before) == is_due


def test_a_sharded_weight_holds_a_local_tensor(sharded):
    sharded.reshard()
    assert type(sharded[0].weight._local_tensor) is torch.Tensor


@needs_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
class TestTorchScript:
    @staticmethod
    def function():
        def same(x):
            return x

        return same

    def test_a_scripted_function_knows_its_source(self):
        assert torch_private.scripted_from(torch.jit.script(same := self.function())) is same

    def test_an_exported_method_has_a_modifier(self):
        assert hasattr(torch.jit.export(self.function()), "_torchscript_modifier")
        assert torch_private.is_script_entry(torch.jit.export(self.function()))
        assert not torch_private.is_script_entry(torch.jit.ignore(self.function()))

    def test_a_function_can_be_kept_out_of_the_cache(self):
        torch_private.forget_scripted(same := self.function())
        assert torch.jit.script(same) is not torch.jit.script(same)

    def test_a_scripted_function_can_be_copied_with_its_defaults(self):
        unit = torch.jit.CompilationUnit("def scale(x, by: int = 2):\n    return x * by\n")
        duplicate = torch_private.copy_script_function(unit.scale)
        assert (duplicate(torch.ones(())), duplicate(by=3, x=torch.ones(()))) == (2, 3)

    def test_a_name_can_be_overridden(self):
        (same := self.function())._jit_override_qualname = "other"
        assert torch_private.script_name(same) == "other"

    def test_script_impl_counts_frames(self):
        assert "_frames_up" in inspect.signature(torch.jit._script._script_impl).parameters

    def test_trace_lists_stubs(self):
        assert "stubs" in torch.jit._recursive.make_stubs_from_exported_methods.__code__.co_varnames
        assert "original_method" in torch.jit._recursive.ScriptMethodStub._fields


def test_fabric_routes_each_call_through_forward_of_its_module_class(monkeypatch):
    fabric, calls = L.Fabric(accelerator="cpu"), []
    wrapper = fabric.setup(nn.Linear(1, 1))
    monkeypatch.setattr(lightning_private.wrapper_class(fabric), "forward", lambda *args: calls.append(args))
    wrapper(1)
    assert calls == [(wrapper, 1)]
    assert lightning_private.is_fabric_module(type(wrapper))


def test_the_callback_connector_has_its_name_and_the_callback_class():
    trainer = make_trainer()
    assert type(trainer._callback_connector).__name__ == "_CallbackConnector"
    assert lightning_private.callback_class(trainer) is L.Callback


def test_validate_callbacks_list_reads_the_state_keys():
    class Keyed(L.Callback):
        @property
        def state_key(self):
            readers.append(sys._getframe(1).f_code.co_name)
            return "key"

        def state_dict(self):
            return {"a": 1}

    readers = []
    make_trainer(Keyed())
    assert "_validate_callbacks_list" in readers
