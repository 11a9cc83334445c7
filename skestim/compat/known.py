"""What a fit knows of its module, and how it finds out the rest.

How X is encoded, how y is read and how long a fit takes may depend on the module. A factory shows
that only once it is built, which needs the sizes of the data. So a fit is planned for a plain
module, and is begun again if the one that is built is another kind.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import nn

from skestim import integrations
from skestim.arguments import signature_of
from skestim.core.estimator import Estimator, trained_state
from skestim.heads import Head, Raw
from skestim.heads.choosing import head_for
from skestim.inputs.loader import Begun
from skestim.inputs.nested import Tree
from skestim.integrations.protocols import Traits
from skestim.model.model import Model
from skestim.model.modules import SIZES, build_module
from skestim.model.probe import Probe
from skestim.runtime.randomness import fork_rng


class Misplanned(Exception):
    """A fit has found out more of its module, before it has trained."""

    def __init__(self, known: "Known") -> None:
        self.known = known


@dataclass(frozen=True)
class Known:
    """What is known of a module. It is the `Review` of a fit that was planned by this.

    Attributes
    ----------
    traits : Traits
    is_seen : bool
        Whether `traits` are those of a module that has been built.
    is_raw : bool
        Whether its own loss gets the labels as they are, since it does not predict them.
    begun : dict
        The passes over iterables that have been looked into, for a fit that begins again.
    """

    traits: Traits = field(default_factory=Traits)
    is_seen: bool = False
    is_raw: bool = False
    begun: Begun | None = None

    @classmethod
    def of(cls, module: object) -> Self:
        """Return what the argument `module` shows by itself."""
        return cls(integrations.traits_of(module), isinstance(module, nn.Module))

    @classmethod
    def of_core(cls, core: Estimator) -> Self:
        """Return what a trained model shows."""
        model = trained_state(core).model
        traits = model.traits
        if traits.inner_task is not None and model.head.language_task is None:
            traits = replace(traits, inner_task=None)
        return cls(traits, True, model.head.is_raw)

    def by_building(self, module: Any, params: dict[str, Any] | None) -> Self:
        """Build the module to see it, if that needs nothing of the data."""
        if self.is_seen or not callable(module) or signature_of(module).parameters.keys() & SIZES:
            return self
        with fork_rng(torch.device("cpu"), 0, python=True):
            traits = integrations.traits_of(build_module(module, params, {}))
        return replace(self, traits=traits, is_seen=True)

    def head(self, make: Callable[[Tree], Head], labels: Tree = None) -> Head:
        """Return the head for this module, given how to `make` the usual one for some labels."""
        head = head_for(make(None if self.is_raw else labels), self.traits, labels)
        if not self.is_raw or head.is_raw or not head.has_module_loss:
            return head
        raw = Raw()
        raw.embeds = any(output.embeds for output in head.output_heads().values())
        return raw

    def as_raw(self) -> Misplanned:
        return Misplanned(replace(self, is_raw=True))

    def of_traits(self, traits: Traits) -> None:
        if not self.is_seen and traits != self.traits:
            raise Misplanned(replace(self, traits=traits, is_seen=True))

    def of_outputs(self, model: Model, probe: Probe) -> None:
        if may_turn_raw(model.head) and not model.head.suits(probe):
            raise self.as_raw()


def may_turn_raw(head: Head) -> bool:
    """Tell whether a head predicts labels only if the module, which has its own loss, can."""
    heads = head.output_heads().values()
    return head.has_module_loss and all(x.estimator_type and not x.weighs_classes for x in heads)


def planned(known: Known, attempt: Callable[[Known], None]) -> None:
    """Make an attempt at a fit, and another each time that it finds out more."""
    known = replace(known, begun={})
    while True:
        try:
            return attempt(known)
        except Misplanned as found:
            known = found.known
