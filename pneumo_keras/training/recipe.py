"""The arguments of `fit`: a recipe holds the training settings, and a job applies them to a model and a split."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from numbers import Integral, Real
from typing import Any

import keras
import numpy as np
from keras.optimizers import Optimizer

from pneumo_keras.data import Dataset, Split
from pneumo_keras.data.resizing import validate_resize_method
from pneumo_keras.messages import InputError, require_at_least
from pneumo_keras.training.backbones.views import View
from pneumo_keras.training.distribution import Hardware, detect_hardware

JOB_ROLES = ("main", "variation", "control")
UNSUPPORTED_OVERRIDES = ("train_step", "test_step", "compute_loss", "compute_metrics")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The training settings. Each run copies the optimizer, metrics and callbacks, so runs can share a recipe.

    Args:
        optimizer: A Keras optimizer, its name, or a function from the run's step count to an optimizer.
        epochs: The maximum number of epochs.
        batch_size: The global batch size, which is divided among the devices.
        loss: As in `Model.compile`.
        metrics: As in `Model.compile`. Accuracy is always logged as well.
        class_weights: A mapping like `class_weight` in `Model.fit`, or True to balance the training set's classes.
        resize: "fast", "antialiased", "bilinear" or "nearest". The run and its bundle apply it to every image.
        augmentation: A function that builds a layer for grayscale images with values from 0 to 255.
        views: Augmentation functions whose features are cached, for a frozen backbone, instead of `augmentation`.
            Each epoch samples one view of each image. None stands for the original image.
        callbacks: As in `Model.fit`.
        threshold: The lowest probability that is predicted positive, or a function that selects it from the `Run`.

    Raises:
        InputError: If a value is not supported.
    """

    optimizer: Optimizer | str | Callable[[int], Optimizer]
    epochs: int
    batch_size: int = 32
    loss: str | keras.losses.Loss = "binary_crossentropy"
    metrics: Sequence[Any] = ()
    class_weights: bool | Mapping[int, float] | None = False
    resize: str = "fast"
    augmentation: Callable[[], keras.Layer] | None = None
    views: Sequence[View] = ()
    callbacks: Sequence[keras.callbacks.Callback] = ()
    threshold: float | Callable[[Any], float] = 0.5

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size"):
            value = getattr(self, name)
            _check_argument(isinstance(value, Integral), name, value, "an integer")
            require_at_least(1, **{name: value})
        for name in ("metrics", "views", "callbacks"):
            value = getattr(self, name)
            if value is None:
                object.__setattr__(self, name, ())
            else:
                _check_argument(isinstance(value, list | tuple), name, value, "a list")
        _validate_compile_arguments(self.optimizer, self.loss, self.metrics)
        _validate_class_weights(self.class_weights)
        validate_resize_method(self.resize)
        for callback in self.callbacks:
            _validate_callback(callback)

        if self.augmentation is not None:
            is_factory = callable(self.augmentation) and not isinstance(self.augmentation, keras.Layer)
            _check_argument(is_factory, "augmentation", self.augmentation, "a function that returns a layer")
            if self.views:
                raise InputError("A recipe takes views or augmentation, not both.")
        is_probability = isinstance(self.threshold, Real) and 0 < float(self.threshold) < 1
        _check_argument(is_probability or callable(self.threshold), "threshold", self.threshold, "between 0 and 1")

    def build_optimizer(self, step_count: int) -> Optimizer:
        """Resolve the `optimizer` argument.

        Args:
            step_count: The run's total number of training steps, for a learning-rate schedule.

        Returns:
            The optimizer whose configuration the run copies.

        Raises:
            InputError: If `optimizer` is a function that does not return a Keras optimizer.
        """
        if isinstance(self.optimizer, str | Optimizer):
            return keras.optimizers.get(self.optimizer)
        optimizer = self.optimizer() if isinstance(self.optimizer, type) else self.optimizer(step_count)
        _check_argument(isinstance(optimizer, Optimizer), "the result of optimizer", optimizer, "a Keras optimizer")
        return optimizer


def get_metric_name(metric: Any) -> str:
    """Return the name of `metric`, without the per-process counter that Keras appends to a generated name."""
    if isinstance(metric, str):
        return metric
    if not isinstance(metric, keras.Metric):
        return getattr(metric, "__name__", "")
    base_name = re.sub(r"_\d+$", "", metric.name)
    is_generated = base_name.replace("_", "") == type(metric).__name__.lower()
    return base_name if is_generated else metric.name


def _check_argument(condition: bool, name: str, value: object, expected: str) -> None:
    if not condition:
        raise InputError(f"{name} must be {expected}, not {value!r}.")


def _is_resolvable(resolve_name: Callable[[str], object], identifier: object) -> bool:
    """Return whether `identifier` is callable, or a name that `resolve_name` resolves."""
    if not isinstance(identifier, str):
        return callable(identifier)
    try:
        resolve_name(identifier)
    except (TypeError, ValueError):
        return False
    return True


def _validate_compile_arguments(optimizer: object, loss: object, metrics: Sequence[object]) -> None:
    is_optimizer = isinstance(optimizer, Optimizer) or _is_resolvable(keras.optimizers.get, optimizer)
    _check_argument(
        is_optimizer, "optimizer", optimizer, "a Keras optimizer, its name, or a function of the step count"
    )
    _check_argument(_is_resolvable(keras.losses.get, loss), "loss", loss, "a Keras loss, its name, or a function")
    for metric in metrics:
        is_metric = metric in ("acc", "accuracy") or _is_resolvable(keras.metrics.get, metric)
        _check_argument(is_metric, "each of metrics", metric, "a Keras metric, its name, or a function")


def _validate_class_weights(class_weights: object) -> None:
    if class_weights is None or isinstance(class_weights, bool | np.bool_):
        return
    is_valid = isinstance(class_weights, Mapping) and all(
        label in (0, 1) and isinstance(weight, Real) and 0 <= float(weight) < math.inf
        for label, weight in class_weights.items()
    )
    _check_argument(
        is_valid, "class_weights", class_weights, "True, False, or a mapping from 0 and 1 to weights of 0 or more"
    )


def _validate_callback(callback: object) -> None:
    _check_argument(isinstance(callback, keras.callbacks.Callback), "each of callbacks", callback, "a Keras callback")
    if isinstance(callback, keras.callbacks.BackupAndRestore):
        raise InputError("callbacks cannot include BackupAndRestore: `fit` itself resumes an interrupted run.")
    if isinstance(callback, keras.callbacks.TensorBoard) and not find_spec("tensorboard"):
        raise InputError("The TensorBoard callback needs the extra, as in `pip install '.[tensorboard]'`.")


@dataclass(frozen=True)
class Job:
    """One training run to perform: a model, a recipe, a dataset and a split.

    Args:
        name: The model's name in tables and reports.
        build_model: A function that returns an untrained model. It maps images of shape (batch, size, size, channels),
            with values from 0 to 255, to probabilities of pneumonia of shape (batch, 1).
        recipe: The training settings.
        dataset: The images and labels.
        split: The rows of each subset. Its seed also seeds the weights, batch order, augmentation and dropout.
        hardware: The devices and precision. By default they are detected.
        role: "main" for the study's own recipe, "variation" for a change to some of its settings, or "control".
        settings: For a variation, the name of the model that it `varies` and the changed values.

    Raises:
        InputError: If `role` is unknown.
    """

    name: str
    build_model: Callable[[], keras.Model]
    recipe: Recipe
    dataset: Dataset
    split: Split
    hardware: Hardware = field(default_factory=detect_hardware)
    role: str = "main"
    settings: Mapping[str, object] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_argument(self.role in JOB_ROLES, "role", self.role, "main, variation or control")
        object.__setattr__(self, "dataset", self.dataset.with_resize(self.recipe.resize))

    def __str__(self) -> str:
        return f"{self.name}, {self.split.name} split, seed {self.split.seed}"

    @property
    def identity(self) -> dict[str, Any]:
        """The values of the `model`, `split` and `seed` columns, which identify the job's rows in every table."""
        return {"model": self.name, "split": self.split.name, "seed": self.split.seed}

    @property
    def step_count(self) -> int:
        """The total number of training steps, unless training stops early."""
        return self.recipe.epochs * math.ceil(len(self.split.train) / self.recipe.batch_size)

    def build(self) -> tuple[keras.Model, keras.Layer | None]:
        """Build the model and then the augmentation, with the same random state on every call.

        Returns:
            The untrained model, and the augmentation layer or None.

        Raises:
            InputError: If `fit` does not support the model.
        """
        model = self.build_network()
        augmentation = self.recipe.augmentation() if self.recipe.augmentation else None
        return model, augmentation

    def build_augmentation(self) -> keras.Layer | None:
        """Build the augmentation without the model, with the split's seed.

        Returns:
            The augmentation layer, or None if the recipe has none.
        """
        keras.utils.set_random_seed(self.split.seed)
        return self.recipe.augmentation() if self.recipe.augmentation else None

    def build_network(self) -> keras.Model:
        """Call `build_model` with the split's seed, and validate the result.

        Returns:
            The untrained model.

        Raises:
            InputError: If the model has no `keras.Input`, does not map square images to one probability, or overrides
                a training method such as `train_step`.
        """
        keras.utils.set_random_seed(self.split.seed)
        model = self.build_model()
        self._validate_model(model)
        return model

    def _validate_model(self, model: keras.Model) -> None:
        if not hasattr(model, "input_shape"):
            raise InputError(f"{self.name} must start with a keras.Input, as a Functional or Sequential model does.")
        shape = model.input_shape
        has_square_input = len(shape) == 4 and shape[1] and shape[1] == shape[2]
        if not has_square_input or model.output_shape != (None, 1):
            raise InputError(
                f"{self.name} must map square images to one probability, not {shape} to {model.output_shape}."
            )
        has_linear_output = getattr(model.layers[-1], "activation", None) is keras.activations.linear
        if has_linear_output and getattr(self.recipe.loss, "from_logits", False):
            raise InputError(f"{self.name} must output a probability. Add a sigmoid, and remove from_logits=True.")
        for method in UNSUPPORTED_OVERRIDES:
            if getattr(type(model), method) is not getattr(keras.Model, method):
                raise InputError(f"{self.name} overrides {method}, which `fit` does not support. Use `Model.fit`.")
