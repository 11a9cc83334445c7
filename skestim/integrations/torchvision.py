"""torchvision's datasets, and those that are written like them."""

from collections.abc import Mapping

from skestim.integrations import Integration


class _Torchvision(Integration):
    def class_numbers(self, dataset: object) -> Mapping[object, int]:
        if getattr(dataset, "target_transform", None) is not None:  # It may number them anew.
            return {}
        if isinstance(numbers := getattr(dataset, "class_to_idx", None), Mapping):
            return numbers
        names = getattr(dataset, "classes", None)
        if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
            return {name: number for number, name in enumerate(names)}
        return {}


INTEGRATION = _Torchvision()
