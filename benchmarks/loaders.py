"""An eager fit from a Dataset, beside a plain torch loop with a DataLoader of the same settings.

Both use Adam at a constant rate, shuffle, and do not validate. skestim is given the classes, and
has compile=False, which is what a step that cannot be replayed gets.
"""

import common  # isort: skip

import copy
from functools import partial

import speed
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

from skestim import TorchClassifier

BATCH, N_CLASSES = 32, speed.N_CLASSES


class Flipped(Dataset):
    def __init__(self, n_rows):
        self.images = torch.randint(256, (n_rows, 3, 32, 32), dtype=torch.uint8)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, row):
        image = self.images[row] / 255
        return image.flip(2) if torch.rand(()) < 0.5 else image, row % N_CLASSES


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.gru = nn.Embedding(1000, 32), nn.GRU(32, N_CLASSES, batch_first=True)

    def forward(self, tokens, lengths):
        return self.gru(self.table(tokens))[0][torch.arange(len(tokens)), lengths - 1]


def pad(items):
    rows, labels = zip(*items, strict=True)
    lengths = torch.tensor(list(map(len, rows)))
    return nn.utils.rnn.pad_sequence(rows, batch_first=True), lengths, torch.tensor(labels)


def adversarial(module, features, target, optimizer):
    features.requires_grad_()
    (slope,) = torch.autograd.grad(F.cross_entropy(module(features), target), features)
    optimizer.zero_grad()
    loss = F.cross_entropy(module(features.detach() + 0.1 * slope.sign()), target)
    loss.backward()
    optimizer.step()
    return loss


def workloads():
    """Return each one's module, dataset, loader settings, step and epochs."""
    table = TensorDataset(torch.randn(4096, 20), torch.arange(4096) % N_CLASSES)
    items = [table[row] for row in range(len(table))]
    convolutions = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, N_CLASSES)),
    )
    texts = [(torch.randint(1000, (5 + row % 20,)), row % N_CLASSES) for row in range(2048)]
    return {
        "small MLP, TensorDataset": (speed.Net(20, 64), table, {}, None, 6),
        "small MLP, list of items": (speed.Net(20, 64), items, {}, None, 6),
        "images, augmented": (convolutions, Flipped(2048), {}, None, 3),
        "images, one worker": (convolutions, Flipped(2048), {"num_workers": 1}, None, 3),
        "GRU, padded": (Recurrent(), texts, {"collate_fn": pad}, None, 3),
        "train_step, TensorDataset": (speed.Net(20, 64), table, {}, adversarial, 4),
        "train_step, list of items": (speed.Net(20, 64), items, {}, adversarial, 4),
        "train_step, images": (convolutions, Flipped(2048), {}, adversarial, 2),
    }


def plain_loop(module, dataset, settings, step, epochs):
    module = copy.deepcopy(module)
    optimizer = torch.optim.Adam(module.parameters(), speed.LR)
    loader = DataLoader(dataset, BATCH, shuffle=True, **settings)
    for _ in range(epochs):
        for *inputs, target in loader:
            if step is not None:
                step(module, *inputs, target, optimizer)
                continue
            optimizer.zero_grad()
            F.cross_entropy(module(*inputs), target).backward()
            optimizer.step()


def with_skestim(module, dataset, settings, step, epochs):
    TorchClassifier(
        module,
        loader_params=settings,
        train_step=step,
        optimizer="adam",
        lr=speed.LR,
        schedule="constant",
        batch_size=BATCH,
        max_epochs=epochs,
        early_stopping=False,
        compile=False,
        device="cpu",
    ).fit(dataset, classes=range(N_CLASSES))


def main():
    common.print_machine()
    rows = []
    for name, work in workloads().items():
        runs = {run: partial(run, *work) for run in (plain_loop, with_skestim)}
        n_steps = work[-1] * len(work[1]) / BATCH
        rows.append([name, *common.column(common.times(runs, 5), 1e-6 * n_steps).values()])
    common.print_table(["Microseconds a step", "Plain loop", "skestim"], rows)


if __name__ == "__main__":
    main()
