"""A pretrained matcher opens its own autocast for features, finds sub-pixel positions from matmul-based
distances, and refuses to run unless matmuls are exact.
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

SOURCE = "https://github.com/Parskatt/RoMaV2/issues/35"
FORMAT = "tf32"
CULPRIT = "matcher"
FIX = {"strict_stages": "predict"}
SHOWS_IN = "exception"
VAL_METRIC = "pixel_error"
HIGHER_IS_BETTER = False
STAGE = "predict"
STEPS = 0


def refine(coarse, anchors, weight):
    nearness = (-torch.cdist(coarse, anchors).square() / 1e-4).softmax(-1)
    return ((nearness * weight)[..., None] * anchors).sum(-2) / (nearness * weight).sum(-1, keepdim=True)


class Matcher(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1))
        line = torch.linspace(0.5, 0.9, 48)
        self.register_buffer("anchors", torch.cartesian_prod(line, line))

    @torch.inference_mode()
    def forward(self, patches, coarse):
        if torch.get_float32_matmul_precision() != "highest":
            raise RuntimeError("this matcher needs exact matmuls")
        with torch.autocast(patches.device.type, torch.bfloat16):
            confidence = self.features(patches).sigmoid()
        return refine(coarse, self.anchors, confidence.float())


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.matcher = Matcher().eval().requires_grad_(False)

    def predict_step(self, batch, batch_idx):
        return batch[1], self.matcher(*batch)


def score(outputs):
    truth, found = (torch.cat(part) for part in zip(*outputs, strict=True))
    return 640 * (found - truth).norm(dim=-1).mean()


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    loader = DataLoader(TensorDataset(torch.randn(256, 16), 0.55 + 0.3 * torch.rand(256, 2)), batch_size=128)
    return Model(), loader, loader
