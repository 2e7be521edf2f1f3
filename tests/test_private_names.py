"""One case for each private name of torch and Lightning, so that a failure says which one an upgrade broke."""

import operator

import lightning as L
import pytest
import torch
import torch.distributed.fsdp
from torchmetrics import MeanMetric

from lightning_precision_guard._utils import torch_private
from tests.helpers import Healthy, make_trainer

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
nn.RNNBase._update_flat_weights"""
TRAINER = """_run_stage _teardown _loggers _logger_connector._callback_metrics strategy._lightning_optimizers
fit_loop.epoch_loop._batches_that_stepped _checkpoint_connector._loaded_checkpoint _checkpoint_connector.resume_end
_logger_connector.epoch_end_reached"""
FABRIC = """_precision _loggers _connector._precision_instance _connector._precision_input
_connector._check_and_init_precision _models_setup"""
FABRIC_MODULE = "_original_module _forward_module _strategy _register_backward_hook"

OWNERS = {
    "torch": (lambda: torch, TORCH),
    "Metric": (MeanMetric, "_defaults _update_count _computed _forward_cache _is_synced"),
    "Trainer": (make_trainer, TRAINER),
    "Fabric": (lambda: L.Fabric(accelerator="cpu"), FABRIC),
    "_FabricModule": (lambda: L.Fabric(accelerator="cpu").setup(Healthy()), FABRIC_MODULE),
}


@pytest.mark.parametrize(("owner", "name"), [(owner, name) for owner in OWNERS for name in OWNERS[owner][1].split()])
def test_name_exists(owner, name):
    path, _, last = name.rpartition(".")
    holder = OWNERS[owner][0]()
    assert hasattr(operator.attrgetter(path)(holder) if path else holder, last)


def test_node_numbers_follow_the_counter():
    first = torch_private.next_sequence_number()
    assert torch_private.sequence_number(torch.ones(1, requires_grad=True).exp().grad_fn) == first


def test_saved_tensor_hooks_can_be_seen():
    assert torch_private.saved_tensor_hooks() is None
    with torch.autograd.graph.save_on_cpu():
        assert torch_private.saved_tensor_hooks() is not None


@pytest.mark.parametrize("fullgraph", [False, True])
def test_dynamo_tells_of_fullgraph(fullgraph):
    compiled = torch.compile(torch.nn.Linear(1, 1), backend="eager", fullgraph=fullgraph)
    assert torch_private.demands_full_graph(compiled.dynamo_ctx) == fullgraph
