"""LoopGuard around the Hugging Face Trainer's ``compute_loss``."""

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from lightning_precision_guard import LoopGuard
from tests.helpers import guard_warnings, variance_by_moments


class FragileTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        loss = loss + variance_by_moments(outputs.logits.flatten(0, 1)).square().mean()
        return (loss, outputs) if return_outputs else loss


def train(trainer_class, arguments=None, **options):
    """Returns the guard's report and warnings, the weights, and the losses that the Trainer has logged."""
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2))
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (64, 16))]
    settings = {"max_steps": 5, "gradient_accumulation_steps": 2, "logging_steps": 1, "eval_steps": 2}
    args = TrainingArguments("out", use_cpu=True, eval_strategy="steps", report_to=[], **settings, **(arguments or {}))
    trainer = trainer_class(model, args, train_dataset=data, eval_dataset=data[:16])
    with guard_warnings() as told, LoopGuard(model, emulate=True, **options) as guard:
        trainer.compute_loss = guard.watch(trainer.compute_loss)
        trainer.train()
    losses = [(row.get("loss"), row.get("eval_loss")) for row in trainer.state.log_history]
    return guard.report, told, list(model.state_dict().values()), losses


@pytest.mark.parametrize("arguments", [{}, {"bf16": True}, {"gradient_checkpointing": True}])
def test_a_healthy_model_is_checked_in_silence_and_keeps_its_bits(arguments):
    report, told, weights, losses = train(Trainer, arguments)
    assert (told, report.skipped, report.unchecked) == ([], [], [])
    assert [check.step for check in report.checks if check.stage == "train"] == [0, 1, 2, 4]
    assert all(check.grad_error > 0 for check in report.checks if check.stage == "train")
    _, _, weights_without_checks, losses_without_checks = train(Trainer, arguments, shadow=False)
    assert all(map(torch.equal, weights, weights_without_checks))
    assert losses == losses_without_checks


def test_a_fault_in_the_loss_is_named_and_pinned():
    report, [warning], _, _ = train(FragileTrainer, on_divergence="pin")
    assert "pinned variance_by_moments" in str(warning)
    assert not report.checks[-1].suspicious
