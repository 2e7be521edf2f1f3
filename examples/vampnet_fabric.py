"""The VAMPnet of vampnet.py, trained by a Fabric loop.

python vampnet_fabric.py DATA            warns, and turns TF32 off
python vampnet_fabric.py DATA --marked   is silent
"""

import math

import lightning as L
import torch
from common import hardware, summarize
from vampnet import LaggedFrames, VAMPnet, arguments, marked_vamp_score, vamp_score

from lightning_precision_guard import PrecisionGuardPlugin, Report


def main(argv: list[str] | None = None) -> Report:
    args = arguments(__doc__).parse_args(argv)
    L.seed_everything(args.seed)
    accelerator, emulate = hardware(args.devices)

    guard = PrecisionGuardPlugin(args.policy, on_divergence=args.on_divergence, emulate=emulate)
    fabric = L.Fabric(plugins=[guard], accelerator=accelerator, devices=args.devices)
    score = marked_vamp_score if args.marked else vamp_score

    with guard:  # Fabric has no teardown, so this gives the flags back.
        fabric.launch()
        network = VAMPnet().network
        network, optimizer = fabric.setup(network, torch.optim.Adam(network.parameters(), 5e-3))
        loader = fabric.setup_dataloaders(LaggedFrames(args.data).train_dataloader())
        for _ in range(math.ceil(args.steps / len(loader))):
            for now, later in loader:
                optimizer.zero_grad()
                fabric.backward(-score(network(now), network(later)))
                optimizer.step()

    if fabric.is_global_zero:
        summarize(guard.report)
    return guard.report


if __name__ == "__main__":
    main()
