"""The VAMPnet of vampnet.py, trained from a YAML file.

python vampnet_cli.py fit --config vampnet.yaml --data.folder DATA                       warns
python vampnet_cli.py fit --config vampnet.yaml --data.folder DATA --model.marked true   is silent
"""

from common import hardware, summarize
from lightning.pytorch.cli import LightningArgumentParser

from lightning_precision_guard import PrecisionGuard, Report
from lightning_precision_guard.cli import PrecisionGuardCLI


class CLI(PrecisionGuardCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        accelerator, emulate = hardware()
        parser.set_defaults({"trainer.accelerator": accelerator, "precision_guard.emulate": emulate})


def main(argv: list[str] | None = None) -> Report:
    trainer = CLI(args=argv, save_config_callback=None).trainer
    guard = next(callback for callback in trainer.callbacks if isinstance(callback, PrecisionGuard))
    if trainer.is_global_zero:
        summarize(guard.report)
    return guard.report


if __name__ == "__main__":
    main()
