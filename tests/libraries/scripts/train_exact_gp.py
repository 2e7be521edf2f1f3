"""gpytorch's exact GP, on noisy readings of a wave. An argument gives the span of its inputs."""

import sys

import gpytorch
import lightning as L
import torch
from torch.utils.data import DataLoader

SPAN = 100


def readings(count, seed, span):
    generator = torch.Generator().manual_seed(seed)
    x = span * torch.rand(count, 1, generator=generator)
    return x, x[:, 0].sin() + 0.1 * torch.randn(count, generator=generator)


class GP(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


class Regression(L.LightningModule):
    def __init__(self, span=SPAN):
        super().__init__()
        self.save_hyperparameters()
        self.gp = GP(*readings(200, 0, span))
        self.mll = gpytorch.mlls.ExactMarginalLogLikelihood(self.gp.likelihood, self.gp)

    def forward(self, x):
        return self.gp(x).mean

    def training_step(self, batch):
        x, y = batch
        return -self.mll(self.gp(x), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


def train(span=SPAN, **options):
    L.seed_everything(0)
    model = Regression(span)
    trainer = L.Trainer(accelerator="cpu", max_epochs=20, **options)
    trainer.fit(model, DataLoader([readings(200, 0, span)], batch_size=None))
    trainer.save_checkpoint("model.ckpt")
    return model


def load():
    return Regression.load_from_checkpoint("model.ckpt")


@torch.no_grad()
def predict(model):
    return model.eval()(readings(100, 1, model.hparams.span)[0])


def error(model):
    """The root mean square error on new readings."""
    return (predict(model) - readings(100, 1, model.hparams.span)[1]).square().mean().sqrt().item()


if __name__ == "__main__":
    train(*map(float, sys.argv[1:]))
