"""pytorch-forecasting's Temporal Fusion Transformer on four waves. Its `predict` builds a Trainer of its own."""

import lightning as L
import numpy as np
import pandas as pd
from pytorch_forecasting import QuantileLoss, TemporalFusionTransformer, TimeSeriesDataSet


def waves(**options):
    series, time = np.divmod(np.arange(4 * 40), 40)
    value = 3 + np.sin(time / 3 + series) + 0.1 * np.random.default_rng(0).normal(size=len(time))
    return TimeSeriesDataSet(
        pd.DataFrame({"series": series.astype(str), "time": time, "value": value}),
        time_idx="time",
        target="value",
        group_ids=["series"],
        static_categoricals=["series"],
        time_varying_unknown_reals=["value"],
        max_encoder_length=12,
        max_prediction_length=4,
        add_relative_time_idx=True,
        **options,
    )


def train(**options):
    L.seed_everything(0)
    data, latest = waves(), waves(predict_mode=True)
    model = TemporalFusionTransformer.from_dataset(data, hidden_size=8, attention_head_size=2, loss=QuantileLoss())
    trainer = L.Trainer(accelerator="cpu", max_epochs=1, gradient_clip_val=0.1, **options)
    trainer.fit(model, data.to_dataloader(batch_size=32), latest.to_dataloader(train=False))
    trainer.save_checkpoint("model.ckpt")
    return model


def load():
    return TemporalFusionTransformer.load_from_checkpoint("model.ckpt")


def predict(model):
    return model.predict(waves(predict_mode=True), trainer_kwargs={"accelerator": "cpu"})


if __name__ == "__main__":
    predict(train())
