"""PINA's physics-informed network on a Poisson problem. Its Trainer is a subclass, and its tensors are too."""

import lightning as L
import torch
from pina import LabelTensor, Trainer
from pina.model import FeedForward
from pina.problem.zoo import Poisson2DSquareProblem
from pina.solver import PhysicsInformedSingleModelSolver


def parts():
    problem = Poisson2DSquareProblem()
    problem.discretise_domain(40)
    return {"problem": problem, "model": FeedForward(2, 1, layers=[16, 16])}


def train(**options):
    L.seed_everything(0)
    solver = PhysicsInformedSingleModelSolver(**parts())
    trainer = Trainer(solver, train_size=0.8, val_size=0.2, accelerator="cpu", max_epochs=5, **options)
    trainer.train()
    trainer.save_checkpoint("model.ckpt")
    return solver


def load():
    return PhysicsInformedSingleModelSolver.load_from_checkpoint("model.ckpt", **parts())


@torch.no_grad()
def predict(solver):
    return solver(LabelTensor(torch.linspace(0, 1, 20).view(10, 2), ["x", "y"])).tensor


if __name__ == "__main__":
    train()
