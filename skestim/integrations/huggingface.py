"""Hugging Face's transformers, peft and datasets."""

from collections.abc import Mapping

from torch import nn

from skestim.integrations import LABEL_NAMES, Integration

# The usual rate would make a pretrained transformer forget what it has learnt.
_FINE_TUNING_LR = 5e-5


class _HuggingFace(Integration):
    def learning_rate(self, module: nn.Module) -> float | None:
        if not getattr(module, "name_or_path", None):  # It was built from a config.
            return None
        trained = sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
        frozen = sum(weight.numel() for weight in module.parameters()) - trained
        return _FINE_TUNING_LR if trained > frozen else None  # An adapter takes the usual rate.

    def has_default_loss(self, module: nn.Module) -> bool:
        return type(module).__module__.startswith(("transformers.", "peft."))

    def remedy_for_outputs(self, outputs: Mapping[str, object]) -> str | None:
        if "last_hidden_state" in outputs:
            return "Load it with a head, as AutoModelForSequenceClassification does."
        return None

    def class_numbers(self, dataset: object) -> Mapping[object, int]:
        features = getattr(dataset, "features", None)
        if not isinstance(features, Mapping):
            return {}
        label = next((features[name] for name in LABEL_NAMES if name in features), None)
        return {name: number for number, name in enumerate(getattr(label, "names", None) or ())}


INTEGRATION = _HuggingFace()
