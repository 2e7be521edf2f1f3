"""Fine-tunes pretrained models under the guard, as a user would. None may raise an alarm or have a check skipped.

python -m benchmarks.real_models [--device cuda] [NAME ...]

It needs `transformers` and `matplotlib`, and downloads about 450 MB from Hugging Face.
"""

import argparse
import sys
import warnings
from pathlib import Path

import lightning as L
import torch
import transformers
from matplotlib import cbook, image

from benchmarks.measuring import make_trainer
from lightning_precision_guard import PrecisionGuard, PrecisionGuardWarning

STEPS, VALIDATION_BATCHES = 5, 2


class FineTuning(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch):
        return self.model(**batch).loss

    def validation_step(self, batch):
        output, labels = self.model(**batch), batch["labels"]
        guesses = output.logits.argmax(-1)
        if labels.dim() == 2:
            guesses, labels = guesses[:, :-1], labels[:, 1:]
        accuracy = (guesses == labels).float().mean()
        self.log_dict({"val_loss": output.loss, "val_accuracy": accuracy}, batch_size=len(labels))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 2e-5)


def language_model(name):
    text = (Path(__file__).parents[1] / "LICENSE").read_text()
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(" ".join(text.split()[:600])).input_ids)
    batches = tokens[: (STEPS + VALIDATION_BATCHES) * 64].view(-1, 2, 32)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return model, [{"input_ids": batch, "labels": batch} for batch in batches]


def image_classifier(name):
    """Crops of a photograph, labelled by the half that they come from."""
    photo = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg"))).permute(2, 0, 1)[:, ::2, ::2]
    photo, batches = (photo / 255 - 0.45) / 0.225, []
    for corners in torch.randint(160, (STEPS + VALIDATION_BATCHES, 4, 2)):
        crops = torch.stack([photo[:, top : top + 96, left : left + 96] for top, left in corners])
        batches.append({"pixel_values": crops, "labels": corners[:, 0] // 80})
    return transformers.AutoModelForImageClassification.from_pretrained(name), batches


MODELS = {"distilbert/distilgpt2": language_model, "microsoft/resnet-50": image_classifier}


def passes(name, precision, device):
    L.seed_everything(0, verbose=False)
    model, batches = MODELS[name](name)
    emulate = device == "cpu" and precision == "32-true"
    guard = PrecisionGuard("tf32", on_divergence="warn", emulate=emulate)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = make_trainer([guard], device, precision=precision)
        trainer.fit(FineTuning(model), iter(batches[:STEPS]), torch.utils.data.DataLoader(batches[STEPS:], None))
    told = [item.message for item in caught if issubclass(item.category, PrecisionGuardWarning)]
    checks = guard.report.checks
    worst = {
        "loss": max((check.loss_error or 0 for check in checks), default=0),
        "gradient": max((check.grad_error or 0 for check in checks), default=0),
        "validation": max((error for check in checks for error in (check.metric_errors or {}).values()), default=0),
    }
    print(
        f"{name}, {checks[0].format if checks else precision}: {len(checks)} checks, "
        f"{sum(check.suspicious for check in checks)} suspicious, {len(guard.report.skipped)} skipped; largest errors: "
        + ", ".join(f"{what} {error:.2%}" for what, error in worst.items()),
        *told,
        sep="\n",
        flush=True,
    )
    return bool(checks) and not (told or guard.report.skipped)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=" or ".join(MODELS))
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    args = parser.parse_args()
    if unknown := set(args.names) - MODELS.keys():
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(MODELS)}")
    names, precisions = args.names or MODELS, ("32-true", "bf16-mixed")
    results = [passes(name, precision, args.device) for name in names for precision in precisions]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
