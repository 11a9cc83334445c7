"""Give the training code that a module brings along its place in the loop."""

from skestim.checks import is_auto, listing
from skestim.core.config import Budget, TrainConfig
from skestim.core.progress import Progress
from skestim.core.replicas import Replicas
from skestim.hooks.protocol import Hook, Run
from skestim.integrations.protocols import OwnTraining, Position, Traits


class OwnTrainingHook(Hook):
    """Passes the events of a fit on to the module, and what that logs into the history."""

    def __init__(self, own: OwnTraining, progress: Progress) -> None:
        self._own, self._progress = own, progress

    def _notify(self, event: str, run: Run) -> None:
        position = self._own.position
        position.epoch, position.step = max(run.epoch - 1, 0), run.global_step
        position.batch, position.stop = self._progress.open_epoch.get("used", 0), run.stop
        self._own.notify(event)

    def on_train_begin(self, run: Run) -> None:
        self._notify("on_train_begin", run)

    def on_epoch_begin(self, run: Run) -> None:
        self._notify("on_epoch_begin", run)

    def on_batch_begin(self, run: Run) -> None:
        self._notify("on_batch_begin", run)

    def on_gradients(self, run: Run) -> None:
        self._notify("on_gradients", run)

    def on_batch_end(self, run: Run) -> None:
        self._notify("on_batch_end", run)

    def on_epoch_end(self, run: Run) -> None:
        self._notify("on_epoch_end", run)
        run.history[-1].update(for_history(self._own.logged()))

    def on_train_end(self, run: Run) -> None:
        self._notify("on_train_end", run)


def for_history(logged: dict[str, float]) -> dict[str, float]:
    """Leave out what would replace the counts of a row."""
    return {name: x for name, x in logged.items() if name not in ("epoch", "global_step")}


def first_position(
    config: TrainConfig, budget: Budget, n_batches: int | None, replicas: Replicas
) -> Position:
    """Return what a module may ask of a call before it begins."""
    return Position(
        batches_per_step=config.accumulate_steps,
        n_epochs=budget.n_epochs,
        n_steps=budget.n_steps,
        n_batches=n_batches,
        rank=replicas.rank,
        n_processes=replicas.size,
    )


def check_not_overruled(config: TrainConfig, traits: Traits) -> None:
    """Refuse the arguments that a module's own code takes the place of."""
    if traits.has_own_optimizer:
        given = {
            "optimizer": config.names_optimizer,
            "optimizer_params": config.optimizer_params,
            "lr": not is_auto(config.lr),
            "weight_decay": not is_auto(config.weight_decay),
            "param_groups": config.param_groups,
        }
        if names := list(filter(given.get, given)):
            raise ValueError(
                f"{listing(names)} would be ignored: the module has configure_optimizers. Make it "
                f"an argument of the module, which a search can tune as in module__lr."
            )
    if traits.has_own_step and (config.train_step is not None or config.uses_torch_compile):
        name = "train_step" if config.train_step is not None else "compile=True"
        raise ValueError(f"{name} cannot be combined with the module's own training_step.")
