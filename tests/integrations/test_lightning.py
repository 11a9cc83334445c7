"""A `LightningModule` trains as it does under Lightning's own trainer."""

import argparse
import copy
import pickle

import numpy as np
import pytest
import torch
from sklearn.model_selection import GridSearchCV
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, StackDataset

import skestim
from skestim import TorchClassifier, TorchRegressor, TorchTransformer
from tests.plain import resumed, seeded
from tests.support import assert_same_weights, blobs

lightning = pytest.importorskip("lightning")
torchmetrics = pytest.importorskip("torchmetrics")
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

X, Y = blobs(72)
FEATURES, LABELS = torch.tensor(X).float(), torch.tensor(Y)
SETTINGS = {"batch_size": 16, "max_epochs": 4, "shuffle": False, "early_stopping": False}


class Lit(lightning.LightningModule):
    def __init__(self, lr=0.1, schedule=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        smoothing = 0.1 * self.current_epoch + 0.01 * batch_idx + 0.001 * self.global_step
        loss = F.cross_entropy(self(x), y, label_smoothing=smoothing)
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.accuracy.update(self(x), y)
        self.log_dict({"val_loss": F.cross_entropy(self(x), y), "val_acc": self.accuracy})

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        if self.hparams.schedule == "epoch":
            return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.5)]
        if self.hparams.schedule == "step":
            steps = self.trainer.estimated_stepping_batches
            scheduler = {
                "scheduler": lr_scheduler.OneCycleLR(optimizer, 0.1, steps),
                "interval": "step",
            }
        elif self.hparams.schedule == "lambda":
            scheduler = lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 / (1 + epoch))
        elif self.hparams.schedule == "plateau":
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
            scheduler = {"scheduler": plateau, "monitor": "val_loss"}
        else:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


def by_lightning(module, dataset, validation=None, **settings):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "logger": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=4, enable_model_summary=False, **quiet, **settings
    )
    loaders = [data and DataLoader(data, 16) for data in (dataset, validation)]
    trainer.fit(copy.deepcopy(module), *loaders)
    return trainer


@pytest.mark.parametrize("schedule", [None, "epoch", "step", "lambda", "plateau"])
def test_weights_and_logs_are_lightnings(schedule):
    module = seeded(Lit, schedule=schedule)
    trainer = by_lightning(
        module, StackDataset(FEATURES, LABELS), StackDataset(FEATURES[:40], LABELS[:40])
    )
    model = TorchClassifier(module, **SETTINGS).fit(X, Y, X_val=X[:40], y_val=Y[:40])
    assert_same_weights(model, trainer.model, atol=1e-5)
    for name, value in trainer.callback_metrics.items():
        assert model.history_[-1][name] == pytest.approx(value.item(), rel=1e-4)
    assert model.predict(X).tolist() == trainer.model(FEATURES).argmax(1).tolist()


def test_accumulation_and_clipping_are_lightnings():
    module = seeded(Lit, schedule="step")
    dataset = StackDataset(FEATURES[:64], LABELS[:64])
    trainer = by_lightning(module, dataset, accumulate_grad_batches=2, gradient_clip_val=0.1)
    model = TorchClassifier(module, accumulate_steps=2, clip_norm=0.1, **SETTINGS).fit(dataset)
    assert_same_weights(model, trainer.model, atol=1e-5)


class OfDicts(Lit):
    def training_step(self, batch):
        return {"loss": F.cross_entropy(self(batch["x"]), batch["label"])}


class Numbers(Lit):
    def training_step(self, batch):
        return F.l1_loss(self(batch[0]), batch[1])


class Autoencoder(Lit):
    def training_step(self, batch):
        return F.mse_loss(self(batch[0]), batch[0][:, :3])


class WithLabels(Lit):
    def training_step(self, batch):
        x, y = batch
        return F.cross_entropy(self(x), y)


@pytest.mark.parametrize(
    ("kind", "estimator", "dataset", "data"),
    [
        (OfDicts, TorchClassifier, StackDataset(x=FEATURES, label=LABELS), None),
        (Numbers, TorchRegressor, StackDataset(FEATURES, 90 * FEATURES[:, 1:]), (X, 90 * X[:, 1:])),
        (Autoencoder, TorchTransformer, StackDataset(FEATURES), (X,)),
        (WithLabels, TorchTransformer, StackDataset(FEATURES, LABELS), (X, Y)),
    ],
)
def test_the_step_gets_batches_as_a_loader_gives_them(kind, estimator, dataset, data):
    module = seeded(kind)
    expected = by_lightning(module, dataset).model
    for given in filter(None, [(dataset,), data]):
        model = estimator(module, **SETTINGS).fit(*given)
        assert_same_weights(model, expected, atol=1e-5)
        output = getattr(model, "transform", model.predict_outputs)(X)
        np.testing.assert_allclose(output, expected(FEATURES).detach(), atol=1e-4)


@pytest.mark.parametrize("schedule", ["epoch", "step", "lambda"])
def test_it_resumes(schedule, tmp_path):
    model = TorchClassifier(Lit, module_params={"schedule": schedule}, random_state=0, **SETTINGS)
    assert_same_weights(resumed(model, tmp_path, X, Y), model.fit(X, Y))


def test_it_is_searched_stored_and_trained_on(tmp_path):
    names = np.array(["cat", "dog", "owl"])[Y]
    model = TorchClassifier(Lit, random_state=0, **SETTINGS)
    search = GridSearchCV(model, {"module__lr": [0.0, 0.05]}, cv=2, error_score="raise")
    best = search.fit(X, names).best_estimator_
    assert search.best_params_ == {"module__lr": 0.05}
    assert best.score(X, names) > 0.9
    loaded = pickle.loads(pickle.dumps(best))
    assert_same_weights(loaded.partial_fit(X, names), best.partial_fit(X, names))
    best.save(tmp_path / "model")
    assert skestim.load(tmp_path / "model", trusted=True).score(X, names) == best.score(X, names)


def test_early_stopping_goes_by_the_validation_step():
    model = TorchClassifier(seeded(Lit), patience=2, max_epochs=30).fit(
        X, Y, X_val=X, y_val=Y[::-1]
    )
    losses = [row["val_loss"] for row in model.history_]
    assert len(losses) < 30
    kept = F.cross_entropy(model.module_(FEATURES), LABELS.flip(0)).item()
    assert kept == pytest.approx(min(losses), rel=1e-5)


class Transfer(Lit):
    """Its first layers are put in evaluation mode by the method that is named."""

    def __init__(self, when):
        super().__init__()
        self.when, self.net = when, nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), self.net)
        self.hold("init")

    def hold(self, when):
        if when == self.when:
            self.net[:2].eval()

    def on_fit_start(self):
        self.hold("fit")

    def on_train_epoch_start(self):
        self.hold("epoch")


@pytest.mark.parametrize("when", ["init", "fit", "epoch"])
def test_layers_in_evaluation_mode_stay_in_it(when):
    module, dataset = seeded(Transfer, when), StackDataset(FEATURES, LABELS)
    model = TorchClassifier(module, **SETTINGS).fit(X, Y, X_val=X, y_val=Y)
    assert_same_weights(model, by_lightning(module, dataset, dataset).model, atol=1e-5)
    assert not any(layer.training for layer in model.module_.modules())
    assert not pickle.loads(pickle.dumps(model)).partial_fit(X, Y).module_.net[0].running_mean.any()


def test_a_resumed_epoch_logs_nothing_of_its_remainder(tmp_path):
    model = TorchClassifier(seeded(Lit), random_state=0, **SETTINGS)
    history = resumed(model, tmp_path, X, Y).history_
    expected = [row["train_loss"] for row in model.fit(X, Y).history_]
    assert [row.get("train_loss") for row in history] == [expected[0], None, *expected[2:]]


class Probabilities(Lit):
    def forward(self, x):
        return self.net(x).softmax(dim=1)


class ChangesBatches(Lit):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return -batch[0], batch[1]


class Manual(Lit):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


class TwoOptimizers(Lit):
    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[i].parameters(), 0.1) for i in (0, 2)]


class OwnUpdate(Lit):
    def optimizer_step(self, *arguments):
        super().optimizer_step(*arguments)


class AsksForData(Lit):
    def on_train_start(self):
        self.n_rows = len(self.trainer.datamodule)


@pytest.mark.parametrize(
    ("module", "settings", "name"),
    [
        (Manual, {}, "automatic_optimization"),
        (TwoOptimizers, {}, "one optimizer"),
        (Probabilities, {}, "ends in a softmax"),
        (ChangesBatches, {}, "on_after_batch_transfer"),
        (OwnUpdate, {}, "optimizer_step"),
        (AsksForData, {}, "trainer.datamodule"),
        (Lit, {"lr": 0.1}, "lr.* would be ignored"),
        (Lit, {"loss": nn.CrossEntropyLoss()}, "loss would be ignored"),
        (Lit, {"class_weight": "balanced"}, "class_weight"),
        (Lit, {"module_params": {"schedule": "plateau"}}, "val_loss"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(module, settings, name):
    with pytest.raises((ValueError, NotImplementedError), match=name):
        TorchClassifier(module, **SETTINGS, **settings).fit(X, Y)


def test_its_checkpoints_are_a_warm_start(tmp_path):
    module = seeded(Lit, schedule="step")
    module.hparams.update(options=argparse.Namespace(folder=tmp_path), seed=np.int64(3))
    trainer = by_lightning(module, StackDataset(FEATURES, LABELS))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    for start, expected in ((Lit, trainer.model), (Lit().net, trainer.model.net)):
        model = TorchClassifier(start, warm_start_from=tmp_path / "last.ckpt").initialize(X)
        assert_same_weights(model, expected)
