"""The model that `Model.fit` trains. It wraps the user's variables in input preprocessing and CPU optimizations."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import keras

from pneumo_keras.messages import InputError
from pneumo_keras.training.backbones.features import get_feature_dtype
from pneumo_keras.training.backend import configure_jit
from pneumo_keras.training.description import describe
from pneumo_keras.training.distribution import assign_replica_seeds, warn_if_onednn_disabled
from pneumo_keras.training.input_pipeline import InputPreprocessing
from pneumo_keras.training.model_graph import ModelParts, flatten_layers, get_optimizer_settings, list_seed_generators
from pneumo_keras.training.recipe import Job, get_metric_name


class TrainingModel(keras.Model):
    """A functional model whose `sample_weight` has two columns: the loss weight, and a mask that is 0 for padding.

    Callbacks are attached to `user_model` instead, so that they save, inspect and stop the model that the user built.
    """

    def __init__(self, inputs: keras.KerasTensor, outputs: keras.KerasTensor) -> None:
        super().__init__(inputs=inputs, outputs=outputs)
        self.history = None

    def compute_loss(self, x: Any, y: Any, y_pred: Any, sample_weight: Any, training: bool = True) -> Any:
        """Compute the loss with the first column of `sample_weight`."""
        return super().compute_loss(x, y, y_pred, sample_weight[:, 0], training)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any) -> Any:
        """Compute unweighted metrics without the padding rows."""
        if keras.backend.backend() == "tensorflow":  # the only backend that pads. Padding rows come last
            row_count = keras.ops.cast(keras.ops.sum(sample_weight[:, 1]), "int32")
            y = y[:row_count]
            y_pred = y_pred[:row_count]
        return super().compute_metrics(x, y, y_pred)

    @property
    def trainable_variables(self) -> list[keras.Variable]:
        """The variables in the order of the user's model, because an optimizer matches its state to them by index."""
        user_variables = getattr(vars(self).get("user_model"), "trainable_variables", [])
        variables = [*user_variables, *super().trainable_variables]
        return list({id(variable): variable for variable in variables}.values())

    @property
    def trainable_weights(self) -> list[keras.Variable]:
        """The same list as `trainable_variables`."""
        return self.trainable_variables

    @property
    def stop_training(self) -> bool:
        """The flag of the user's model, on which callbacks set it."""
        return getattr(vars(self).get("user_model"), "stop_training", False)

    @stop_training.setter
    def stop_training(self, value: bool) -> None:
        if "user_model" in vars(self):
            self.user_model.stop_training = value

    def attach_user_model(self, model: keras.Model, job: Job) -> None:
        """Compile `model` with this model's optimizer, so that a callback can change or save the optimizer's state."""
        metrics = _copy_metrics(job)
        model.compile(self.optimizer, job.recipe.loss, metrics=metrics, jit_compile=False, auto_scale_loss=False)
        labels = keras.ops.zeros((1, 1))
        model._compile_metrics.build(labels, labels)  # `mode="auto"` reads the direction from the built metrics
        if hasattr(self, "jax_state_sync"):
            model.__dict__["jax_state_sync"] = self.jax_state_sync
        self.__dict__["user_model"] = model  # not by assignment, or Keras would track it as a sublayer

    def make_train_function(self, force: bool = False) -> None:
        """Build the train function and share it with the user's model, from which TensorBoard reads the graph."""
        super().make_train_function(force)
        self.user_model.__dict__["train_function"] = self.train_function


def compile_training_model(
    job: Job, model: keras.Model, augmentation: keras.Layer | None, parts: ModelParts | None
) -> TrainingModel:
    """Return a compiled model that trains the variables of `model`. Call it in `job.hardware.scope()`.

    Its inputs are cached pixels or, if `parts` holds a frozen backbone and a head, the backbone's cached features.
    It modifies attributes of the layers, which `preserve_attributes` restores.
    """
    backbone, network = parts or (None, model)
    if job.hardware.is_cpu_optimized:
        from pneumo_keras.training.cpu_kernels.optimized_model import optimize_for_cpu
        from pneumo_keras.training.cpu_kernels.warp import optimize_augmentation

        warn_if_onednn_disabled()
        use_single_channel = backbone is None and job.hardware.precision == "float32"
        network = optimize_for_cpu(network, job.hardware.precision, is_grayscale=use_single_channel)
        if augmentation is not None:
            optimize_augmentation(augmentation)
    if backbone is None:
        inputs = keras.Input(model.input_shape[1:3], dtype="uint8")
        network_inputs = InputPreprocessing(augmentation, network.input_shape[-1])(inputs)
    else:
        inputs = keras.Input(backbone.output_shape[1:], dtype=get_feature_dtype(backbone).name)
        network_inputs = keras.ops.cast(inputs, "float32")
    training_model = TrainingModel(inputs, network(network_inputs))
    if job.hardware.replica_count > 1:
        assign_replica_seeds(training_model)

    optimizer = _copy_optimizer(job.recipe.build_optimizer(job.step_count))
    metrics = _copy_metrics(job)
    training_model.compile(optimizer, job.recipe.loss, metrics=metrics, jit_compile=configure_jit(training_model))
    training_model.attach_user_model(model, job)
    training_model.optimizer.build(training_model.trainable_variables)
    return training_model


def _copy_optimizer(template: keras.Optimizer) -> keras.Optimizer:
    config, excluded_names = get_optimizer_settings(template)
    optimizer = type(template).from_config(config)
    optimizer.exclude_from_weight_decay(var_names=excluded_names)
    return optimizer


def _copy_metrics(job: Job) -> list[Any]:
    metrics = [_copy_metric(metric, job.hardware.replica_count) for metric in job.recipe.metrics]
    return metrics if "accuracy" in map(get_metric_name, metrics) else ["accuracy", *metrics]


def _copy_metric(metric: Any, replica_count: int) -> Any:
    """Return a copy of `metric` whose variables belong to the current strategy."""
    if not isinstance(metric, keras.Metric):
        return metric
    with suppress(TypeError, ValueError):
        metric_copy = type(metric).from_config(metric.get_config() | {"name": get_metric_name(metric)})
        if describe(metric_copy) == describe(metric):
            return metric_copy
    if replica_count > 1:
        raise InputError(f"To run on several devices, the metric {metric.name!r} needs a complete get_config().")
    return metric


def override_batch_norm_momentum(model: keras.Model, steps_per_epoch: int, epoch_count: int) -> None:
    """Lower the momentum if over 1% of the initial moving statistics would remain at the end of training.

    Such statistics make predictions in inference mode unreliable. The new momentum decays them to 1% in one epoch.
    """
    for layer in flatten_layers(model):
        is_batch_norm = isinstance(layer, keras.layers.BatchNormalization)
        if is_batch_norm and layer.momentum ** (steps_per_epoch * epoch_count) > 0.01:
            layer.momentum = 0.01 ** (1 / steps_per_epoch)


@contextmanager
def preserve_attributes(model: keras.Model, augmentation: keras.Layer | None) -> Iterator[None]:
    """Restore the layers' attributes and the seed generators' classes on exit, even after an exception."""
    roots = [root for root in (model, augmentation) if root is not None]
    generator_classes = [(generator, type(generator)) for root in roots for generator in list_seed_generators(root)]
    layer_attributes = [(layer, dict(vars(layer))) for root in roots for layer in flatten_layers(root)]
    try:
        yield
    finally:
        for generator, generator_class in generator_classes:
            generator.__class__ = generator_class
        for layer, attributes in layer_attributes:
            vars(layer).clear()
            vars(layer).update(attributes)


@contextmanager
def preserve_variables(variables: Sequence[keras.Variable]) -> Iterator[None]:
    """Restore the values of `variables` on exit, so that a layer shared by several jobs starts each one untrained."""
    initial_values = [keras.ops.convert_to_numpy(variable.value).copy() for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, initial_values, strict=True):
            variable.assign(value)
