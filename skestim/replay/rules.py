"""Which tensors and kernels a replay can have."""

from typing import Any

import torch
from torch import Tensor

# Their results have shapes that depend on values, and torch does not tag them so.
_UNTAGGED_DYNAMIC = {"_pack_padded_sequence", "_ctc_loss", "resize_", "resize_as_", "set_"}
READS_VALUES = "it reads a tensor's values"


class CannotCaptureError(Exception):
    """A replay would not be safe, or not worth its memory."""


def check_plain(tensor: Tensor) -> None:
    """Refuse a tensor that is not a plain strided view of one storage, such as a sparse one."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or tensor.is_nested or tensor.is_complex() or tensor.is_quantized:
        raise CannotCaptureError("it has tensors that are not plain and dense")


def check_replayable(operator: Any, args: Any) -> None:
    """Refuse a kernel that would not do the same again on other values."""
    name = operator.overloadpacket.__name__
    if operator.namespace != "aten":
        raise CannotCaptureError(f"it calls {operator}, which is not a kernel of torch's")
    if name == "mkldnn_rnn_layer":
        raise CannotCaptureError("its LSTM keeps what the backward pass needs only under autograd")
    if name == "_cudnn_rnn" and args[11] and args[12]:
        raise CannotCaptureError("the dropout between its RNN's layers has a generator of cuDNN's")
    if torch.Tag.data_dependent_output in operator.tags:
        raise CannotCaptureError(READS_VALUES)
    is_dynamic = torch.Tag.dynamic_output_shape in operator.tags or name in _UNTAGGED_DYNAMIC
    if name == "index":
        is_dynamic = any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1])
    if is_dynamic:
        raise CannotCaptureError(f"it has shapes that depend on the data, from {name}")
