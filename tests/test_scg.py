"""The scaled conjugate gradient optimizer."""

import numpy as np
import pytest

from pneumo_keras.studies.discovery import find_study
from pneumo_keras.training.scg import initialize_nguyen_widrow, minimize_scg, train_scg

SUBSETS = np.tile(np.repeat([0, 1, 2], [80, 20, 20]), (6, 1))  # the same split for six networks


@pytest.fixture(scope="module")
def xor_problem():
    """A model, initial weights, and features and labels that are not linearly separable."""
    generator = np.random.RandomState(0)
    model = find_study("texture-mlp").load_definitions()["build_model"](2, 4)
    features = generator.uniform(-1, 1, (120, 2))
    labels = (features.prod(axis=1) + generator.normal(0, 0.1, 120) > 0).astype(int)
    initial_weights = np.array([initialize_nguyen_widrow(model, generator) for _ in SUBSETS])
    return model, initial_weights, features, labels


@pytest.fixture(scope="module")
def networks(xor_problem):
    return train_scg(*xor_problem, SUBSETS)


def test_minimize_scg_solves_quadratic_in_about_one_step_per_dimension():
    curvatures = np.array([1.0, 3, 10, 30, 100])  # steepest descent would need hundreds of steps

    def evaluate_quadratic(weights, rows):
        error = weights**2 @ curvatures / 2
        return np.c_[error, error], weights * curvatures

    best_weights, _ = minimize_scg(evaluate_quadratic, np.random.RandomState(0).normal(size=(4, 5)), max_epochs=7)
    assert np.abs(best_weights).max() < 1e-4


def test_minimize_scg_decreases_rosenbrock_function_monotonically():
    def evaluate_rosenbrock(weights, rows):
        x, y = weights.T
        error = (1 - x) ** 2 + 100 * (y - x**2) ** 2
        return np.c_[error, error], np.c_[2 * (x - 1) - 400 * x * (y - x**2), 200 * (y - x**2)]

    initial_weights = np.array([[-1.2, 1], [0, 1], [2, -1]])  # the curvature is negative at the second
    best_weights, errors = minimize_scg(evaluate_rosenbrock, initial_weights)
    np.testing.assert_allclose(best_weights, 1, atol=1e-4)
    assert np.nanmax(np.diff(errors[:, :, 0])) <= 0


def test_train_scg_learns_nonlinear_boundary(xor_problem, networks):
    _, _, features, labels = xor_problem
    accuracies = ((networks.predict(features) > 0.5) == labels).mean(axis=1)
    assert accuracies.max() > 0.8


def test_train_scg_stops_after_six_failures_and_returns_best_weights(xor_problem, networks):
    _, _, features, labels = xor_problem
    validation_curves = networks.errors[:, :, 1]
    validation_errors = ((networks.predict(features) - labels)[:, 80:100] ** 2).mean(axis=1)
    assert validation_errors == pytest.approx(np.nanmin(validation_curves, axis=1))
    for curve in validation_curves:
        assert (curve[np.nanargmin(curve) :] > np.nanmin(curve)).sum() == 6


def test_network_is_independent_of_other_networks_and_test_labels(xor_problem, networks):
    model, initial_weights, features, labels = xor_problem
    flipped_labels = np.where(SUBSETS[0] == 2, 1 - labels, labels)
    single_network = train_scg(model, initial_weights[:1], features, flipped_labels, SUBSETS[:1])
    np.testing.assert_allclose(single_network.weights[0], networks.weights[0], atol=1e-5)


def test_predict_matches_keras_model_with_same_weights(xor_problem, networks):
    model, _, features, _ = xor_problem
    offsets = np.cumsum([np.prod(weight.shape) for weight in model.weights])[:-1]
    values = np.split(networks.weights[0], offsets)
    model.set_weights([value.reshape(weight.shape) for value, weight in zip(values, model.weights, strict=True)])
    np.testing.assert_allclose(model(features)[:, 0], networks.predict(features)[0], atol=1e-12)
