"""A VAMPnet of deeptime's, trained batch by batch on a synthetic trajectory with slow and fast coordinates."""

import torch
from deeptime.decomposition.deep import VAMPNet
from torch import nn


def trajectory(frames=10_000):
    memory = torch.linspace(0.95, 0.1, 8)
    noise = torch.randn(frames, 8) * (1 - memory**2).sqrt()
    positions = [torch.randn(8)]
    for kick in noise:
        positions.append(memory * positions[-1] + kick)
    return torch.stack(positions)


if __name__ == "__main__":
    torch.manual_seed(0)
    positions = trajectory()
    layers = [nn.Linear(8, 20), nn.ELU(), nn.Linear(20, 20), nn.ELU(), nn.Linear(20, 6), nn.Softmax(dim=1)]
    estimator = VAMPNet(nn.Sequential(*layers), learning_rate=5e-3)
    for _ in range(40):
        frames = torch.randint(len(positions) - 1, (2000,))
        estimator.partial_fit((positions[frames], positions[frames + 1]))
    torch.save(torch.tensor(estimator.train_scores[:, 1]), "scores.pt")
