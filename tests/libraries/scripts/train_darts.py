"""darts' N-BEATS on a wave. The library builds `pytorch_lightning` Trainers, and pickles their arguments."""

import numpy as np
from darts import TimeSeries
from darts.models import NBEATSModel

NOISE = 0.1 * np.random.default_rng(0).normal(size=160)
WAVE = TimeSeries.from_values((np.sin(np.arange(160) / 3) + NOISE).astype(np.float32))


def train(**options):
    trainer_options = {"accelerator": "cpu", **options}
    model = NBEATSModel(
        12, 4, num_stacks=2, num_layers=2, layer_widths=16, random_state=0, pl_trainer_kwargs=trainer_options
    )
    model.fit(WAVE[:120], val_series=WAVE[120:], epochs=2)
    model.save("model.pt")
    return model


def load():
    return NBEATSModel.load("model.pt")


def predict(model):
    return model.predict(8).values()


def network(model):
    return model.model


if __name__ == "__main__":
    predict(train())
