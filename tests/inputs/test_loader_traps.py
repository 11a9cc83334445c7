"""Samplers are told the epoch, and loaders that cannot be meant as they are get a message."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    TensorDataset,
    get_worker_info,
)

from skestim import Estimator, TorchClassifier, heads
from skestim.hooks import Hook
from tests.plain import resumed
from tests.support import assert_same_weights, linear

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

ROWS = TensorDataset(torch.arange(40.0)[:, None], torch.arange(40) % 2)


class Seen(Hook):
    def on_train_begin(self, run):
        self.epochs = []

    def on_epoch_begin(self, run):
        self.epochs.append([])

    def on_batch_end(self, run):
        self.epochs[-1] += run.batch[0][:, 0].tolist()


def classifier(**loader_params):
    settings = {"batch_size": 4, "max_epochs": 2, "early_stopping": False, "random_state": 0}
    model = TorchClassifier(linear, schedule="constant", hooks=[Seen()], **settings)
    return model.set_params(loader_params=loader_params)


def seen_by_classifier(dataset, **params):
    return classifier(**params).fit(dataset).hooks_[0].epochs


def seen_by_core(dataset, **params):
    loader = DataLoader(dataset, **{} if "batch_sampler" in params else {"batch_size": 4}, **params)
    core = Estimator(linear, heads.Classification(2), hooks=Seen())
    return core.train(loader, epochs=2).hooks_[0].epochs


both_ways = pytest.mark.parametrize("seen_by", [seen_by_classifier, seen_by_core])


def orders_in_plain_loop(epochs):
    sampler = DistributedSampler(ROWS, 1, 0)
    return [sampler.set_epoch(epoch) or list(sampler) for epoch in epochs]


@both_ways
@pytest.mark.parametrize("is_batched", [False, True])
def test_a_sampler_is_told_each_epoch(seen_by, is_batched):
    sampler = DistributedSampler(ROWS, 1, 0)
    params = {"batch_sampler": BatchSampler(sampler, 4, False)} if is_batched else {}
    assert seen_by(ROWS, **params or {"sampler": sampler}) == orders_in_plain_loop([0, 1])
    assert sampler.epoch == 0


def test_the_count_goes_on_in_a_later_call_and_a_resumed_fit(tmp_path):
    model = classifier(sampler=DistributedSampler(ROWS, 1, 0))
    assert_same_weights(resumed(model, tmp_path, ROWS, at_step=13), model.fit(ROWS))
    assert model.partial_fit(ROWS).hooks_[0].epochs == orders_in_plain_loop([2])


class Lines(IterableDataset):
    def __init__(self, is_shared=False, is_shuffled=False):
        self.is_shared, self.is_shuffled = is_shared, is_shuffled

    def __iter__(self):
        rows, worker = list(range(40)), get_worker_info()
        if self.is_shared and worker:
            rows = rows[worker.id :: worker.num_workers]
        if self.is_shuffled:
            random.shuffle(rows)
        return ((np.float32([row]), row % 2) for row in rows)


class CountedLines(Lines):
    def __len__(self):
        return 40


@both_ways
@pytest.mark.parametrize("stream", [Lines(), CountedLines(is_shuffled=True)])
@pytest.mark.filterwarnings("ignore:Length of IterableDataset")
def test_workers_that_each_read_all_of_a_stream(seen_by, stream):
    with pytest.warns(UserWarning, match="Each of the 2 workers reads all.*get_worker_info"):
        seen_by(stream, num_workers=2)


@both_ways
@pytest.mark.parametrize(("stream", "n_workers"), [(Lines(True), 2), (Lines(), 1)])
def test_a_stream_that_is_read_once_gets_no_message(seen_by, stream, n_workers):
    assert list(map(sorted, seen_by(stream, num_workers=n_workers))) == [list(range(40))] * 2


class Noise(Dataset):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 40

    def __getitem__(self, row):
        return np.float32([self.draw()]), row % 2


@both_ways
@pytest.mark.parametrize(("n_workers", "make"), [(1, np.random.default_rng), (2, random.Random)])
def test_workers_that_copy_a_datasets_generator(seen_by, n_workers, make):
    with pytest.warns(UserWarning, match="generator of its own.*worker_init_fn"):
        seen_by(Noise(make(0).random), num_workers=n_workers)


class NoisyLines(Lines):
    def __init__(self):
        super().__init__(is_shared=True)
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return ((x + np.float32(self.rng.random()), y) for x, y in super().__iter__())


@both_ways
def test_workers_that_copy_a_streams_generator(seen_by):
    with pytest.warns(UserWarning, match="generator of its own.*worker_init_fn"):
        seen_by(NoisyLines(), num_workers=2)


def seed_own(worker):
    get_worker_info().dataset.draw = np.random.default_rng(get_worker_info().seed).random


@both_ways
@pytest.mark.parametrize("is_own", [False, True])
def test_the_remedies_give_new_numbers_and_no_message(seen_by, is_own):
    dataset = Noise(np.random.default_rng(0).random if is_own else np.random.random)
    seen = seen_by(dataset, num_workers=2, worker_init_fn=seed_own if is_own else None)
    assert np.unique(seen).size == 80


class Folders(Dataset):
    def __init__(self, *names):
        self.class_to_idx = {name: number for number, name in enumerate(names)}

    def __len__(self):
        return 12

    def __getitem__(self, row):
        return np.float32([row]), row % len(self.class_to_idx)


@pytest.mark.parametrize(
    "wrap", [lambda data: data, lambda data: Subset(data, range(9)), lambda data: data + data]
)
def test_validation_rows_that_number_their_classes_differently(wrap):
    training = wrap(Folders("ant", "bee", "cat"))
    with pytest.raises(ValueError, match="'cat' has the label 1 there, and the label 2 in X"):
        classifier().fit(training, X_val=wrap(Folders("ant", "cat")))
    assert "val_loss" in classifier().fit(training, X_val=wrap(Folders("ant", "bee"))).history_[0]


def test_classes_that_are_listed_among_a_datasets_features():
    def listing(*names):
        dataset = Folders(*names)
        dataset.features = {"label": SimpleNamespace(names=list(names))}
        dataset.class_to_idx = list(names)
        return dataset

    with pytest.raises(ValueError, match="'bee' has the label 0 there, and the label 1 in X"):
        classifier().fit(listing("ant", "bee"), X_val=listing("bee", "ant"))
