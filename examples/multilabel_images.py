"""Find which digits an image shows, and count an image only if all its labels are right."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from skestim import TorchClassifier, metrics, nn


def pairs_of_digits(images, digits, n_rows):
    """Put two digits side by side, and mark both among ten labels."""
    left, right = np.random.default_rng(0).integers(len(images), size=(2, n_rows))
    marks = np.eye(10, dtype=int)
    return np.dstack([images[left], images[right]]), marks[digits[left]] | marks[digits[right]]


def all_right(y_true, y_pred, sample_weight=None):
    return np.average((y_true == y_pred).all(axis=1), weights=sample_weight)


data = load_digits()
images, test_images, digits, test_digits = train_test_split(
    data.images, data.target, random_state=0
)
training, test = (
    pairs_of_digits(images, digits, 2000),
    pairs_of_digits(test_images, test_digits, 500),
)

model = TorchClassifier(nn.ImageCNN, scoring=metrics.custom("all_right", all_right), random_state=0)
model.fit(*training)
results = model.evaluate(*test, metrics="binary_accuracy")
print(f"Images with all labels right: {results['all_right']:.3f}")
print(f"Single labels right: {results['binary_accuracy']:.3f}")
