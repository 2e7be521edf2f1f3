"""gpytorch's sparse variational GP (SVGP), on noisy readings of a wave."""

import gpytorch
import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset

SPAN, READINGS = 20, 512


def readings(count, seed):
    generator = torch.Generator().manual_seed(seed)
    x = SPAN * torch.rand(count, 1, generator=generator)
    return x, x[:, 0].sin() + 0.1 * torch.randn(count, generator=generator)


class GP(gpytorch.models.ApproximateGP):
    def __init__(self, points):
        distribution = gpytorch.variational.CholeskyVariationalDistribution(len(points))
        super().__init__(gpytorch.variational.VariationalStrategy(self, points, distribution))
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.gp = GP(torch.linspace(0, SPAN, 64)[:, None])
        self.elbo = gpytorch.mlls.VariationalELBO(gpytorch.likelihoods.GaussianLikelihood(), self.gp, READINGS)

    def forward(self, x):
        return self.gp(x).mean

    def training_step(self, batch):
        x, y = batch
        return -self.elbo(self.gp(x), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


def train(**options):
    L.seed_everything(0)
    model = Regression()
    trainer = L.Trainer(accelerator="cpu", max_epochs=15, **options)
    trainer.fit(model, DataLoader(TensorDataset(*readings(READINGS, 0)), batch_size=128, shuffle=True))
    trainer.save_checkpoint("model.ckpt")
    return model


def load():
    return Regression.load_from_checkpoint("model.ckpt")


@torch.no_grad()
def predict(model):
    return model.eval()(readings(100, 1)[0])


def error(model):
    """The root mean square error on new readings."""
    return (predict(model) - readings(100, 1)[1]).square().mean().sqrt().item()


if __name__ == "__main__":
    train()
