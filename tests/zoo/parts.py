"""Data loaders and layers that several cases use."""

from itertools import pairwise

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def loaders(tensors, n_val, batch_size, seed, val_batch_size=None):
    """Returns a training loader, and a validation loader of the first ``n_val`` samples, by default in one batch."""
    train = TensorDataset(*(t[n_val:] for t in tensors))
    val = TensorDataset(*(t[:n_val] for t in tensors))
    order = torch.Generator().manual_seed(seed)
    return (
        DataLoader(train, batch_size=batch_size, shuffle=True, drop_last=True, generator=order),
        DataLoader(val, batch_size=val_batch_size or n_val, generator=torch.Generator()),
    )


def mlp(*sizes, act=nn.GELU):
    layers = []
    for a, b in pairwise(sizes):
        layers += [nn.Linear(a, b), act()]
    return nn.Sequential(*layers[:-1])


def upcast(x):
    """Casts like the usual ``.float()``, except that it leaves float64 alone."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
