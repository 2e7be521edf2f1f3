"""Late-interaction retrieval from cached 16-bit token embeddings. Each score is a sum near 30, where bf16
has steps of 1/8, so documents tie. Only an evaluation is run.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

SOURCE = "https://github.com/lightonai/pylate/pull/237"
FORMAT = "bf16-true"
CULPRIT = "late_scores"
FIX = {"format": "bf16-mixed", "strict_functions": "tests.zoo.maxsim_sum.late_scores"}
SHOWS_IN = "metric"
VAL_METRIC = "ndcg"
HIGHER_IS_BETTER = True
STAGE = "validate"
STEPS = 0
SPREAD, NOISE = 0.3, 2.5


def late_scores(queries, documents):
    return torch.einsum("qth,dsh->qdts", queries, documents).amax(-1).sum(-1)


class Model(L.LightningModule):
    def __init__(self, documents):
        super().__init__()
        self.register_buffer("documents", documents)

    def validation_step(self, batch, batch_idx):
        queries, wanted = batch
        top = late_scores(queries, self.documents).topk(10).indices
        discount = 1 / torch.arange(2, 12, dtype=torch.float32, device=top.device).log2()
        self.log("ndcg", ((top == wanted[:, None]) * discount).sum(1).mean())


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    common, content = torch.randn(24), torch.randn(200, 6, 24)
    wanted = torch.randint(200, (192,))
    asked = content[wanted[:, None], torch.randint(6, (192, 32))]
    asked = (asked + NOISE * torch.randn_like(asked)) / (1 + NOISE**2) ** 0.5
    queries, documents = (F.normalize(common + SPREAD * part, dim=-1) for part in (asked, content))
    loader = DataLoader(TensorDataset(queries, wanted), batch_size=64)
    return Model(documents), loader, loader
