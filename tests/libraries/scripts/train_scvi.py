"""scvi-tools' SCVI on synthetic counts. The library builds the Trainer."""

import scvi


def cells():
    scvi.settings.seed = 0
    data = scvi.data.synthetic_iid(batch_size=100, n_genes=50)
    scvi.model.SCVI.setup_anndata(data, batch_key="batch")
    return data


def train(**options):
    model = scvi.model.SCVI(cells(), n_hidden=32, n_latent=4)
    model.train(max_epochs=2, batch_size=64, check_val_every_n_epoch=1, accelerator="cpu", **options)
    model.save("model", overwrite=True)
    return model


def load():
    return scvi.model.SCVI.load("model", adata=cells(), accelerator="cpu")


def predict(model):
    return model.get_latent_representation()


def network(model):
    return model.module


if __name__ == "__main__":
    train()
