"""Scaled conjugate gradient (Møller, 1993) for Keras models, with the defaults of MATLAB's `trainscg`.

Each full-batch step needs two gradient evaluations, which `Model.fit` cannot express. The implementation is vectorized
over networks of the same architecture, one per array row, so that thousands of small networks train in seconds.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from pneumo_keras.training.backend import compile_value_and_gradient

Objective = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class TrainedNetworks:
    """Trained networks of the same architecture.

    Attributes:
        model: The architecture. Its own weights are not used.
        weights: The flattened weights from the epoch with the lowest validation error, of shape
            (network_count, weight_count).
        errors: The mean squared error on the training, validation and test subsets, of shape
            (network_count, epoch_count + 1, 3). It is NaN after a network has stopped.
        seconds: The training time of all networks together.
    """

    model: keras.Model
    weights: np.ndarray
    errors: np.ndarray
    seconds: float

    @property
    def epochs(self) -> np.ndarray:
        """The number of epochs for which each network trained."""
        return np.isfinite(self.errors[:, 1:, 0]).sum(axis=1)

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Return the outputs for `features`, of shape (network_count, sample_count)."""
        weights = ops.convert_to_tensor(self.weights, "float64")
        return ops.convert_to_numpy(_compute_outputs(self.model, weights, features))


def initialize_nguyen_widrow(model: keras.Model, generator: np.random.RandomState) -> np.ndarray:
    """Return flattened initial weights that distribute each dense layer's active regions over inputs from -1 to 1."""
    weights = []
    for layer in model.layers:
        if not layer.weights:
            continue
        input_count, unit_count = layer.kernel.shape
        active_range = 4 if layer.activation is keras.activations.sigmoid else 2
        norm = 0.7 * unit_count ** (1 / input_count) * active_range
        kernel = generator.uniform(-1, 1, (input_count, unit_count))
        kernel *= norm / np.linalg.norm(kernel, axis=0)
        bias = norm * np.linspace(-1, 1, unit_count) * np.sign(kernel[0]) if unit_count > 1 else np.zeros(1)
        weights += [kernel.ravel(), bias]
    return np.concatenate(weights)


def train_scg(
    model: keras.Model, weights: np.ndarray, features: np.ndarray, labels: np.ndarray, subsets: np.ndarray
) -> TrainedNetworks:
    """Train one network from each row of `weights`, minimizing the mean squared error.

    Args:
        model: The architecture, in float64 and with one output.
        weights: Flattened initial weights, of shape (network_count, weight_count).
        features: Inputs of shape (sample_count, feature_count).
        labels: Targets of shape (sample_count,).
        subsets: The subset of each sample for each network, of shape (network_count, sample_count): 0 for training,
            1 for validation (early stopping) and 2 for test.

    Returns:
        The networks, each with the weights of its lowest validation error.
    """
    start_time = time.perf_counter()
    subset_masks = subsets[:, :, None] == np.arange(3)
    sample_weights = subset_masks / subset_masks.sum(axis=1, keepdims=True)

    def compute_errors(weights: Any, sample_weights: Any) -> Any:
        squared_errors = ops.square(_compute_outputs(model, weights, features) - labels.astype(float))
        return ops.sum(squared_errors[:, :, None] * sample_weights, axis=1)

    compute_errors_and_gradient = compile_value_and_gradient(compute_errors, weights, sample_weights)
    best_weights, error_history = minimize_scg(
        lambda weights, rows: compute_errors_and_gradient(weights, sample_weights[rows]), weights
    )
    return TrainedNetworks(model, best_weights, error_history, time.perf_counter() - start_time)


def _compute_outputs(model: keras.Model, weights: Any, features: np.ndarray) -> Any:
    """Call `model` on `features` with each row of the flattened `weights`."""

    def call_network(flat_weights: Any) -> Any:
        values = []
        start = 0
        for variable in model.trainable_variables:
            stop = start + math.prod(variable.shape)
            values.append(ops.reshape(flat_weights[start:stop], variable.shape))
            start = stop
        outputs, _ = model.stateless_call(values, [], features)
        return outputs[:, 0]

    return ops.vectorized_map(call_network, weights)


def _dot_rows(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left * right).sum(axis=1, keepdims=True)


def minimize_scg(
    objective: Objective,
    weights: np.ndarray,
    max_epochs: int = 1000,
    max_failures: int = 6,
    min_gradient: float = 1e-6,
    sigma: float = 5e-5,
    initial_lambda: float = 5e-7,
) -> tuple[np.ndarray, np.ndarray]:
    """Minimize `objective` independently from each row of `weights`.

    Args:
        objective: Takes the weights of some networks and their row indices. Returns their errors, with the training
            error in column 0 and the validation error in column 1, and the gradient of the training error.
        weights: Initial weights, of shape (network_count, weight_count).
        max_epochs: The maximum number of steps.
        max_failures: A network stops when its validation error has exceeded its minimum in this many epochs.
        min_gradient: A network stops when the norm of its gradient is below this value.
        sigma: The length of the finite-difference step that estimates the curvature.
        initial_lambda: The initial damping of the curvature.

    Returns:
        The weights with the lowest validation error, and the errors, of shape (network_count, epoch_count + 1,
        column_count).
    """

    def evaluate_active_networks(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # Most networks stop within tens of epochs and a few take hundreds, so skipping the others saves most work.
        rows = np.flatnonzero(is_active)
        new_errors = errors.copy()
        new_gradient = gradient.copy()
        new_errors[rows], new_gradient[rows] = objective(weights[rows], rows)
        return new_errors, new_gradient

    errors, gradient = objective(weights, np.arange(len(weights)))
    direction = -gradient
    error_history = [errors]
    best_weights = weights
    best_error = errors[:, 1:2]
    damping = np.full_like(best_error, initial_lambda)
    failure_count = np.zeros_like(best_error)
    is_active = np.ones_like(best_error, bool)
    for epoch in range(1, max_epochs + 1):
        is_active &= (failure_count < max_failures) & (_dot_rows(gradient, gradient) >= min_gradient**2)
        if not is_active.any():
            break
        with np.errstate(all="ignore"):  # inactive rows may divide by zero, and are masked
            # Estimate the curvature along the direction by finite differences, and damp it until it is positive.
            squared_norm = _dot_rows(direction, direction)
            probe_step = sigma / np.sqrt(squared_norm)
            _, probe_gradient = evaluate_active_networks(weights + probe_step * direction)
            raw_curvature = _dot_rows(direction, probe_gradient - gradient) / probe_step
            is_indefinite = raw_curvature + damping * squared_norm <= 0
            damping = np.where(is_indefinite, -2 * raw_curvature / squared_norm, damping)
            curvature = raw_curvature + damping * squared_norm

            # Step to the minimum of the quadratic model. The gain ratio is the actual over the predicted reduction.
            slope = -_dot_rows(direction, gradient)
            trial_weights = weights + slope / curvature * direction
            trial_errors, trial_gradient = evaluate_active_networks(trial_weights)
            gain_ratio = 2 * curvature * (errors[:, :1] - trial_errors[:, :1]) / slope**2
            is_accepted = is_active & (gain_ratio >= 0)

            is_restart = epoch % weights.shape[1] == 0
            beta = 0 if is_restart else _dot_rows(trial_gradient, trial_gradient - gradient) / slope
            direction = np.where(is_accepted, beta * direction - trial_gradient, direction)
            damping = np.where(gain_ratio >= 0.75, damping / 4, damping)
            damping = np.where(gain_ratio < 0.25, damping + curvature * (1 - gain_ratio) / squared_norm, damping)
        weights = np.where(is_accepted, trial_weights, weights)
        errors = np.where(is_accepted, trial_errors, errors)
        gradient = np.where(is_accepted, trial_gradient, gradient)

        validation_error = errors[:, 1:2]
        has_improved = validation_error < best_error
        failure_count = np.where(has_improved, 0, failure_count + (validation_error > best_error))
        best_weights = np.where(has_improved, weights, best_weights)
        best_error = np.where(has_improved, validation_error, best_error)
        error_history.append(np.where(is_active, errors, np.nan))
    return best_weights, np.stack(error_history, axis=1)
