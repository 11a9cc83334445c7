"""Descriptions of the parameters that several estimators share."""

import inspect
from collections.abc import Callable
from typing import TypeVar

_Class = TypeVar("_Class", bound=type)

MODULE = """\
module : class, factory or torch.nn.Module
    A class or factory is called at each fresh fit, with those of ``n_features``, ``n_outputs``
    and ``schema`` that its signature names. An instance is copied with its weights. Modules
    return logits, not probabilities."""

CORE = """\
module_params : dict, optional
    More arguments for the class or factory. In grids they are ``module__name``.
input_dtypes : dtype, or dict or tuple of dtypes, optional
    What the module gets. By default floats and booleans take the module's dtype, and so do
    integers, unless they are ragged or the module holds an embedding.
label_shapes : shape, or list or dict of shapes, optional
    The shape of each label, with or without a leading -1. Labels are reshaped to it, and a loss
    function of your own gets that shape, whatever the size of the output. Without it a label is
    reshaped to its output, whose size it must have.
batch_transform : callable, optional
    ``fn(features, labels)`` returns another such pair, for augmentation or mixup. It gets each
    batch of training, on the device. Classes come as numbers, and may go as probabilities.
train_step : callable, optional
    Makes each step, as the body of a plain torch loop does, and returns its loss. It gets those
    of ``module``, ``features``, ``target``, ``optimizer``, ``loss_fn``, ``sample_weight``,
    ``lengths`` and ``global_step`` that it names.
optimizer : {"auto", "adamw", "adam", "sgd"}, torch optimizer class, or dict, default="auto"
    A dict gives several optimizers, by pattern of parameter names. "auto" is AdamW. The
    `update_rules` of the module's `Recipe` then apply too, unless `optimizer_params`, `train_step`
    or a scheduler of torch's is given.
optimizer_params : dict, optional
    More arguments for it. In grids they are ``optimizer__name``.
lr, weight_decay : float or "auto", default="auto"
    By default, those of the module's `Recipe`. Without one there is no decay, and the rate is 0.03
    over the square root of the widest layer's fan-in, but at least 0.001; for SGD it is 0.05. A
    pretrained model, or a module that holds one, gets 0.00005, unless most of it is frozen.
param_groups : dict, optional
    Optimizer settings by pattern of parameter names, as in ``{"encoder.*": {"lr": 1e-5}}``.
    The first pattern that fits a name wins.
schedule : {"auto", "constant", "cosine", "one_cycle", "step", "plateau"}, callable or class
    How the learning rate changes over a call. A function takes the share of the call that is
    done, and returns a factor. "auto" is warm-up and cosine in ``fit``, and constant in
    ``partial_fit`` and ``train``, for a schedule-free optimizer, and for a dataset of unknown
    length. A class from ``torch.optim.lr_scheduler`` is stepped after each
    epoch, but ``OneCycleLR`` and ``CyclicLR`` after each step. ``ReduceLROnPlateau`` follows
    `monitor`.
schedule_params : dict, optional
    The schedule's settings, or the class's arguments. In grids they are ``schedule__name``.
clip_norm : float, None or "auto", default="auto"
    The largest norm of all gradients together. For your own modules, "auto" is no clipping.
accumulate_steps : int, default=1
    How many batches make one optimizer step, with the gradient of all their rows.
average_decay : float, "auto" or None, default="auto"
    Validate and predict with a moving average of the weights, with this decay per step. With
    "auto", a call with a schedule is averaged over the `averaged_share` of the module's `Recipe`,
    if that has one.
freeze : str or list of str, optional
    Patterns of parameters, or of submodules, not to train. Frozen normalisation layers keep
    their running statistics too.
warm_start_from : state dict, path, module or fitted estimator, optional
    Weights for a new module. The path is that of a checkpoint, a state dict or a safetensors file.
    Other libraries' checkpoints do too. A fitted estimator survives ``clone`` only inside
    ``sklearn.frozen.FrozenEstimator``.
warm_start_skip : {"extra", "missing", "both"}, optional
    Allow that source to have weights that the module lacks, or to lack some of the module's.
    A weight of another shape counts as missing.
max_time : float, optional
    Stop a call after this many seconds of training. If they will not do for all its steps, the
    schedule follows the clock, and so still reaches its end. With a `model_dir` it does not,
    so that the fit can be resumed as if unbroken.
metrics : metric, list or dict, optional
    What else to record in ``history_``; anything that `metrics.get` takes. A dict gives the
    metrics names or, with several outputs, lists them by output.
hooks : Hook, function or list, optional
    Each fit works on copies, which are in ``hooks_``. A copy has its own lists and other data, and
    shares the objects that the hook was given, such as a tracker.
model_dir : path, optional
    Where to write checkpoints. Each fit makes its own folder there.
checkpoint_steps : int, optional
    The steps between checkpoints. By default there is one after each epoch.
keep_checkpoints : int, default=3
device : str, torch.device or list of these, default="auto"
    "auto" takes a GPU if there is one, unless the CPU suits the model better, as it does a small
    network on a Mac. A list trains in a new process for each entry, each on its share of every
    batch, and predicts on the first.
distributed : bool, default=False
    Train one model in all the processes that ``torchrun`` has started. Each must make the same
    calls with all of the same data. The batch size is that of all processes together.
precision : {"auto", "float32", "float64", "bfloat16", "float16"}, default="auto"
    "auto" leaves the module in its own dtype, but trains a pretrained one in 32 bits or more. The
    last two, also spelt "bf16" and "fp16", are for the forward pass of training; weights, loss
    and predictions stay in float32.
compile : bool, "auto" or "replay", default="auto"
    "replay" records the step's kernels and replays them, as one graph on a GPU, wherever that
    gives the same result. "auto" does so on the kinds of device where it has been tested, which
    is the CPU. `True` uses ``torch.compile``, and `False` calls the module each time.
verbose : bool, default=False
    Show a progress bar or, if stderr is not a terminal, a line for each epoch. A last line says
    why the fit has stopped, and which weights it has kept."""

RANDOM_STATE = """\
random_state : int, RandomState or Generator, optional
    Fixes the initial weights, the order of rows, dropout and the validation split, and what your
    code draws from numpy's and Python's global generators. All generators are left as they were.
    On a GPU, sums can still vary in their last bits."""

FITTING = """\
batch_size : int or "auto", default="auto"
    "auto" grows with the data, from 16 to 128 for your own modules. For a pretrained model it is
    16 on average, and batches of texts have equal numbers of tokens.
steps_per_epoch : int, optional
    Derive the batch size from this number of batches.
max_epochs : int or "auto", default="auto"
    "auto" is 50 for your own modules and 3 for a pretrained model; more for small data, and fewer
    for very large.
shuffle : bool, default=True
    Whether training takes the rows in a new order in each epoch.
early_stopping : bool or "auto", default="auto"
    Whether to stop when validation no longer improves, and restore the best weights. "auto"
    does if there is an ``X_val``, if one of the next three arguments is set, or if there are
    enough rows (1,000 for your own modules) and no ``steps``. A pretrained model also needs six
    epochs. With `False`, all rows are trained on, the next two arguments must not be set, and
    ``X_val`` is only recorded.
validation_fraction : float, "auto", splitter or list of splits, default="auto"
    The share of rows held out if there is no ``X_val``; "auto" is 0.1 for your own modules. Or what
    scikit-learn takes as ``cv``, such as ``TimeSeriesSplit()``, of which the last split is used.
    The members of an ensemble share out the splits, unless those are in time order.
patience : int or "auto", default="auto"
    How many validations to go on without improvement; "auto" is 10 for your own modules. There is
    one after each epoch, and `hooks.Validate` adds more.
monitor : metric, "loss" or "auto", default="auto"
    What early stopping and the schedules for plateaus watch. "auto" is `scoring` if that is set,
    and otherwise the loss. With "auto", the members of an ensemble watch the loss.
scoring : metric, "loss", or dict by output, optional
    What `score` returns, negated if less is better. By default accuracy or R².
encode : bool, "auto", TableEncoder, tokenizer, image processor or dict, default="auto"
    Whether X passes through a `TableEncoder`. With "auto" it does for the built-in tabular
    modules, and for tables that hold anything but numbers. In grids, the encoder's arguments
    are ``encode__name``. With a pretrained model's tokenizer or processor, X is raw texts, pairs
    of them or images. A dict gives an encoder to each named input.
loader_params : dict, optional
    For X that is a ``Dataset``: settings of torch's ``DataLoader``, such as ``collate_fn``,
    ``num_workers`` and ``sampler``. In grids they are ``loader__name``.
warm_start : bool, default=False
    Whether `fit` goes on from the last fit, with a new schedule."""

LOSS_FUNCTIONS = """\
    A function of two arguments gets the module's output and the target. It may also name any of
    ``output``, ``outputs`` (all that the module returns), ``target``, ``features`` and ``module``.
    It returns a loss for each row or, if there are no weights, one number; or a dict with that as
    "loss", whose other entries are recorded. A class is built for each fit, and a loss's parameters
    are trained. "module" is the loss that the module returns. With `heads.Raw`, any y will do."""

LOSS_PARAMS = """\
loss_params : dict, optional
    More arguments for a class or function. In grids they are ``loss__name``."""

LOSS_WEIGHTS = """\
loss_weights : dict, optional
    With several outputs, the share of each in the loss."""

CLASS_WEIGHT = """\
class_weight : dict or "balanced", optional
    Weights of the classes in the loss; with several outputs, a dict of these by output."""

MONOTONIC_CST = """\
monotonic_cst : dict or array-like of {-1, 0, 1}, optional
    For the default model on a table, the columns with which predictions may only rise (1) or
    only fall (-1): a dict by name, or a value for each column. For two classes, this is about
    the probability of ``classes_[1]``."""

SCALE_TARGET = """\
scale_target : bool or "auto", default="auto"
    Whether to train on standardised targets, and scale predictions back. "auto" does if a
    bias of the module can make up for that, its weights do not already predict in the target's
    units, and the loss is not a function of your own. It warns if targets seem out of reach."""

FITTED = """\
module_ : torch.nn.Module
    The trained module, in evaluation mode.
loss_ : torch.nn.Module or None
    The fit's copy of a loss that is a torch module, with its parameters trained.
history_ : list of dict
    A row for each epoch, for ``pandas.DataFrame``: ``epoch``, ``global_step``, ``lr``, ``loss``,
    its named parts, the metrics and, with validation, those again with the prefix ``val_``.
    `hooks.Validate` adds rows within an epoch.
global_step_ : int
    The optimizer steps made so far.
best_epoch_ : int or None
    The epoch whose weights early stopping restored.
hooks_ : list
    The copies of `hooks` that were called.
warm_start_report_ : dict or None
    The names of the weights that were "loaded", "missing", "extra" or "reshaped".
step_report_ : str
    How the steps were run: "replayed", "compiled", or "eager" and why, in words that may change.
checkpoint_dir_ : path or None
    This fit's folder in `model_dir`."""

FITTED_COMPAT = """\
estimator_ : Estimator
    The trained `Estimator` that this one wraps.
encoder_ : TableEncoder, tokenizer, image processor or None
    How X is encoded; for nested X, a dict or tuple of these.
n_features_in_ : int
    If X is a single array or table.
feature_names_in_ : ndarray of str
    If X is a table with named columns."""

IMPORTANCES = """\
feature_importances_ : ndarray of shape (n_columns,)
    If X is a table: each column's mean absolute value in `explain`, as a share of the total. It
    is worked out when it is first read."""


def documented(**sections: str) -> Callable[[_Class], _Class]:
    """Fill a class docstring's ``{name}`` lines with shared descriptions."""

    def fill(cls: _Class) -> _Class:
        text = inspect.cleandoc(cls.__doc__ or "")
        for name, section in sections.items():
            text = text.replace(f"{{{name}}}", section)
        cls.__doc__ = text
        return cls

    return fill
