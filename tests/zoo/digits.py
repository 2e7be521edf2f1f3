"""Synthetic images with the size and the grey levels of scikit-learn's digits, which is not a dependency."""

import torch
import torch.nn.functional as F


def digits():
    """Returns 1797 flat 8 by 8 images in ten classes, and their labels. They are the same on every call."""
    generator = torch.Generator().manual_seed(0)

    def blots(count, size):
        return F.interpolate(torch.randn(count, 1, size, size, generator=generator), 8, mode="bicubic").flatten(1)

    labels = torch.randint(10, (1797,), generator=generator)
    # With less noise, or less in common, a triplet loss has few near ties.
    images = 0.2 + 0.6 * blots(1, 4) + 0.2 * blots(10, 5)[labels] + 0.18 * blots(1797, 5)
    return (16 * images.clamp(0, 1)).round() / 16, labels
