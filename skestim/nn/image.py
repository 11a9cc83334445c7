"""A small convolutional network for images."""

from collections.abc import Sequence

from torch import Tensor, nn

from skestim.inputs.nested import Tree
from skestim.inputs.schema import Schema
from skestim.layers import Outputs, check_schema
from skestim.recipe import Recipe

_GRID = 2


class ImageCNN(nn.Module):
    """Blocks of convolution, batch normalisation and pooling, for images of any size.

    Images have shape ``(rows, channels, height, width)``, or ``(rows, height, width)`` if they
    are grey. Their range does not matter: pixels from 0 to 255 need no scaling.

    Parameters
    ----------
    n_features : int
        The number of channels.
    n_outputs : int, or dict or tuple of int
    channels : sequence of int, default=(32, 64)
        The width of each block. Each halves the image.
    dropout : float, default=0.1
    schema : Schema, optional
        Filled in by the estimator.
    """

    recipe = Recipe(
        lr=3e-3,
        weight_decay=0.01,
        max_batch_size=64,
        epochs=15,
        min_steps=400,
        max_epochs=100,
        patience=5,
    )

    def __init__(
        self,
        n_features: int,
        n_outputs: Tree,
        *,
        channels: Sequence[int] = (32, 64),
        dropout: float = 0.1,
        schema: Schema | None = None,
    ) -> None:
        super().__init__()
        check_schema(
            schema,
            self,
            lambda x: None not in x.shape and len(x.shape) in (2, 3) and not _channels_last(x),
            "images of shape (rows, channels, height, width) or (rows, height, width)",
        )
        width = 1 if schema and len(schema.shape) == 2 else n_features
        self.layers = nn.Sequential()
        for wider in channels:
            self.layers.append(nn.Conv2d(width, wider, 3, padding=1, bias=False))
            self.layers.extend([nn.BatchNorm2d(wider), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()])
            width = wider
        # A coarse grid keeps some sense of where things are.
        self.layers.extend([nn.AdaptiveMaxPool2d(_GRID), nn.Flatten()])
        self.dropout = nn.Dropout(dropout)
        self.output = Outputs(width * _GRID**2, n_outputs)

    def embed(self, images: Tensor) -> Tensor:
        """Return the pooled responses of the last block."""
        return self.layers(images[:, None] if images.ndim == 3 else images)  # type: ignore[no-any-return]

    def forward(self, images: Tensor) -> Tree:
        return self.output(self.dropout(self.embed(images)))


def _channels_last(schema: Schema) -> bool:
    return len(schema.shape) == 3 and (schema.shape[2] or 0) <= 4 < (schema.shape[0] or 0)
