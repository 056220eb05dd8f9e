"""The optimized CPU layers compute the same outputs, gradients and statistics as Keras's built-in layers."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tiny import build_classifier, create_conv_block

from pneumo_keras.studies.discovery import find_study
from pneumo_keras.training import load_backbone
from pneumo_keras.training.cpu_kernels import fused_ops, winograd
from pneumo_keras.training.cpu_kernels.optimized_layers import FusedBatchNorm, FusedBlock
from pneumo_keras.training.cpu_kernels.optimized_model import optimize_for_cpu
from pneumo_keras.training.cpu_kernels.warp import CompiledWarpBackend, optimize_augmentation
from pneumo_keras.training.model_graph import flatten_layers


class SquaredConv2D(layers.Conv2D):
    def call(self, inputs):
        return super().call(inputs) ** 2


@pytest.fixture
def images():
    keras.utils.set_random_seed(0)
    images = np.random.RandomState(0).uniform(0, 255, (9, 16, 16, 3)).astype("float32")
    images[:, :6] = 0  # a constant border, where every pooling window has ties
    return images


@pytest.fixture
def conv2d_input_sizes(monkeypatch):
    """The height and width of each input of `tf.nn.conv2d`, which Keras's built-in layers do not call."""
    input_sizes = []
    conv2d = tf.nn.conv2d

    def record_input_size(x, *args):
        input_sizes.append(tuple(x.shape[1:3]))
        return conv2d(x, *args)

    monkeypatch.setattr(tf.nn, "conv2d", record_input_size)
    return input_sizes


def count_fused_blocks(model):
    return sum(isinstance(layer, FusedBlock) for layer in optimize_for_cpu(model).layers)


def run_training_step(network, model, images):
    """Return the gradients and the other results of calling `network`, then restore the weights of `model`."""
    initial_weights = model.get_weights()
    labels = np.arange(len(images))[:, None] % 2
    with tf.GradientTape() as tape:
        training_outputs = network(images, training=True)
        loss = tf.reduce_mean(keras.losses.binary_crossentropy(labels, training_outputs))
    gradients = tape.gradient(loss, model.trainable_weights)
    results = [training_outputs, *model.get_weights(), network(images, training=False)]
    model.set_weights(initial_weights)
    return gradients, results


def assert_optimized_model_matches(model, images, grayscale=False):
    generator = np.random.RandomState(0)
    for weight in model.weights:
        if weight.name in ("gamma", "beta", "bias", "moving_mean"):  # a negative gamma turns max into min pooling
            weight.assign(generator.normal(0, 1 if weight.name == "gamma" else 0.1, weight.shape))
    optimized_model = optimize_for_cpu(model, is_grayscale=grayscale)
    gradients, results = run_training_step(optimized_model, model, images[..., :1] if grayscale else images)
    expected_gradients, expected_results = run_training_step(model, model, images)
    # The gradient of a bias before batch normalization is zero, so its computed value is only the rounding error of
    # terms that cancel. They are as large as the other gradients, and float32 sums thousands of them to about 1e-4.
    rounding_error = 1e-4 * max(1, *(np.abs(gradient).max() for gradient in expected_gradients))
    for actual, expected in zip(gradients + results, expected_gradients + expected_results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3 * np.abs(expected).max() + rounding_error)


@pytest.mark.slow
def test_optimized_small_cnn_matches_keras(images):
    model = find_study("small-cnn").load_definitions(image_size=16)["build_model"]()
    for layer in model.layers:
        if isinstance(layer, layers.Dropout):
            layer.rate = 0
    assert count_fused_blocks(model) == 4
    assert_optimized_model_matches(model, images)


def test_fused_block_supports_sequential_model_strides_and_no_bias(images):
    convolution = layers.Conv2D(5, (5, 2), strides=(2, 1), use_bias=False, padding="same")
    model = keras.Sequential(build_classifier(convolution, *create_conv_block()[1:4]).layers)
    assert count_fused_blocks(model) == 1
    assert_optimized_model_matches(model, images)


@pytest.mark.slow
def test_optimized_nested_resnet_matches_keras(images):
    model = build_classifier(load_backbone("resnet18", 16, trainable=True, weights="generated", stages=2))
    assert sum(isinstance(layer, FusedBatchNorm) for layer in flatten_layers(optimize_for_cpu(model))) == 10
    assert_optimized_model_matches(model, images)
    np.testing.assert_allclose(optimize_for_cpu(model, "bfloat16")(images), model(images), atol=0.05)


@pytest.mark.parametrize(
    ("input_size", "kernel_size", "stride", "expected_padded_size"),
    [
        ((2, 2), 3, 1, (3, 3)),
        ((1, 1), 3, 1, (3, 3)),
        ((2, 7), 5, 1, (5, 7)),
        ((3, 1), (2, 4), 1, (3, 4)),
        ((2, 3), 5, 2, (6, 5)),
    ],
)
def test_input_smaller_than_kernel_is_padded_with_equal_results(
    conv2d_input_sizes, input_size, kernel_size, stride, expected_padded_size
):
    keras.utils.set_random_seed(0)
    convolution = layers.Conv2D(6, kernel_size, stride, "same", activation="tanh", bias_initializer="ones")
    model = keras.Sequential([keras.Input((*input_size, 5)), convolution])
    x = tf.constant(np.random.RandomState(0).normal(size=(4, *input_size, 5)), "float32")

    def compute_output_and_gradients(network):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = network(x)
            loss = tf.reduce_sum(y**2)
        return [y, *tape.gradient(loss, [x, *model.trainable_weights])]

    results = compute_output_and_gradients(optimize_for_cpu(model))
    assert conv2d_input_sizes == [expected_padded_size]
    for actual, expected in zip(results, compute_output_and_gradients(model), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_fused_block_pads_input_smaller_than_kernel(images, conv2d_input_sizes):
    model = build_classifier(*create_conv_block(dropout=0), shape=(2, 2, 3))
    assert count_fused_blocks(model) == 1
    assert_optimized_model_matches(model, images[:, -2:, -2:])
    assert set(conv2d_input_sizes) == {(3, 3)}


@pytest.mark.parametrize("options", [{"trainable": False}, {"dtype": "mixed_float16"}, {"kernel_size": 2}])
def test_convolution_that_needs_no_padding_or_has_own_dtype_is_not_replaced(options):
    convolution = layers.Conv2D(4, **{"kernel_size": 3, "padding": "same"} | options)
    assert convolution in optimize_for_cpu(build_classifier(convolution, shape=(2, 2, 3))).layers


@pytest.mark.slow
@pytest.mark.parametrize("size", [(1, 1), (4, 8), (7, 7), (10, 15), (10, 6), (13, 2)])
def test_winograd_matches_conv2d_outputs_and_gradients(size):
    generator = np.random.RandomState(0)
    x = tf.constant(generator.normal(size=(3, *size, 5)), "float32")
    kernel = tf.constant(generator.normal(size=(3, 3, 5, 6)), "float32")
    upstream = tf.constant(generator.normal(size=(3, *size, 6)), "float32")
    with tf.GradientTape(persistent=True) as tape:
        tape.watch([x, kernel])
        y = winograd.convolve(x, kernel)
        expected_y = tf.nn.conv2d(x, kernel, 1, "SAME")
    results = [y, *tape.gradient(y, [x, kernel], upstream)]
    expected_results = [expected_y, *tape.gradient(expected_y, [x, kernel], upstream)]
    for actual, expected in zip(results, expected_results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.mark.slow
def test_winograd_is_used_only_for_large_same_padded_float32_convolutions(images, monkeypatch):
    kernel_shapes = []
    convolve = winograd.convolve

    def record_kernel_shape(x, kernel):
        kernel_shapes.append(kernel.shape)
        return convolve(x, kernel)

    monkeypatch.setattr(winograd, "convolve", record_kernel_shape)
    options = {"kernel_size": 3, "padding": "same", "activation": "tanh"}
    model = build_classifier(
        layers.Conv2D(96, **options), layers.Conv2D(97, **options), layers.Conv2D(98, 3), layers.Conv2D(32, **options)
    )
    optimize_for_cpu(model, "bfloat16")(images)
    assert not kernel_shapes
    assert_optimized_model_matches(model, images)
    assert kernel_shapes == [(3, 3, 96, 97)] * 2


def test_grayscale_input_matches_three_identical_channels(images):
    backbone = load_backbone("resnet18", 16, trainable=True, weights="generated", stages=1)
    standardization = layers.LayerNormalization([1, 2, 3], center=False, scale=False)
    for model in (build_classifier(*create_conv_block(dropout=0)), build_classifier(standardization, backbone)):
        assert_optimized_model_matches(model, images[..., :1].repeat(3, axis=-1), grayscale=True)


@pytest.mark.slow
def test_input_keeps_three_channels_if_they_can_differ_or_have_two_consumers():
    for first_layer in (layers.Rescaling([1, 2, 3]), layers.LayerNormalization(), layers.Dropout(0.5)):
        assert (
            optimize_for_cpu(build_classifier(first_layer, *create_conv_block()), is_grayscale=True).input_shape[-1]
            == 3
        )
    inputs = keras.Input((16, 16, 3))
    model_with_skip_connection = keras.Model(inputs, layers.Concatenate()([layers.Conv2D(4, 1)(inputs), inputs]))
    assert optimize_for_cpu(model_with_skip_connection, is_grayscale=True).input_shape[-1] == 3


@pytest.mark.parametrize(
    ("index", "create_layer"),
    [
        (0, lambda: SquaredConv2D(4, 3, padding="same")),
        (0, lambda: layers.Conv2D(4, 3, padding="same", activation="tanh")),
        (0, lambda: layers.Conv2D(4, 3, padding="same", dilation_rate=2)),
        (0, lambda: layers.Conv2D(4, 3, padding="same", activity_regularizer="l2")),
        (0, lambda: layers.Conv2D(4, 2)),  # an odd output size
        (1, lambda: layers.BatchNormalization(trainable=False)),
        (1, lambda: layers.BatchNormalization(scale=False)),
        (1, lambda: layers.BatchNormalization(axis=1)),
        (2, lambda: layers.ReLU(max_value=6)),
        (2, lambda: layers.Activation("gelu")),
        (3, lambda: layers.MaxPooling2D(3, strides=2)),
        (3, lambda: layers.AveragePooling2D(2)),
    ],
)
def test_block_with_unsupported_layer_is_not_fused(index, create_layer, images):
    keras.utils.set_random_seed(index)
    block_layers = create_conv_block(dropout=0)
    block_layers[index] = create_layer()
    model = build_classifier(*block_layers)
    assert count_fused_blocks(model) == 0
    assert_optimized_model_matches(model, images)


def test_block_with_second_consumer_is_not_fused():
    model = build_classifier(*create_conv_block())
    relu_output = model.layers[4].output
    assert count_fused_blocks(model) == 1
    assert count_fused_blocks(keras.Model(model.input, [model.output, relu_output])) == 0
    assert count_fused_blocks(keras.Model(model.input, model.output + keras.ops.mean(relu_output))) == 0


@pytest.mark.slow
def test_fused_block_keeps_kernel_regularizer():
    model = build_classifier(layers.Conv2D(4, 3, kernel_regularizer="l2"), *create_conv_block()[1:])
    assert count_fused_blocks(model) == 1
    assert float(sum(optimize_for_cpu(model).losses)) == pytest.approx(float(sum(model.losses)))


def test_dropout_masks_have_requested_rate_and_are_uncorrelated():
    rate = 0.3

    def apply_dropout(step):
        seed = tf.constant([5, step], tf.uint32)
        outputs = fused_ops.scale_and_activate(tf.ones((8, 32, 32, 32)), tf.ones(32), tf.zeros(32), rate, seed)
        return outputs.numpy().ravel()

    outputs = apply_dropout(step=0)
    assert (outputs == 0).mean() == pytest.approx(rate, abs=0.005)
    assert outputs.mean() == pytest.approx(1, abs=0.005)
    for other_outputs in (apply_dropout(step=1), np.roll(outputs, 1), np.roll(outputs, 32), np.roll(outputs, 32**3)):
        assert abs(np.corrcoef(outputs, other_outputs)[0, 1]) < 0.01


def test_dropout_gradients_match_explicit_mask(images):
    x = tf.constant(images / 255)
    gamma = tf.constant([1.0, -2, 0.5])
    beta = tf.constant([0.1, 0, -0.1])
    with tf.GradientTape(persistent=True) as tape:
        tape.watch([x, gamma, beta])
        y, _, _ = fused_ops.apply_training_block(x, gamma, beta, 1e-3, 0.4, tf.constant([1, 2], tf.uint32))
        y_without_dropout, _, _ = fused_ops.apply_training_block(x, gamma, beta, 1e-3, 0.0, None)
        expected_y = y_without_dropout * tf.cast(y > 0, "float32") / 0.6
    gradients = tape.gradient(y, [x, gamma, beta])
    expected_gradients = tape.gradient(expected_y, [x, gamma, beta])
    for actual, expected in zip(gradients, expected_gradients, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_optimized_augmentation_matches_keras(images):
    def build_augmentation():
        keras.utils.set_random_seed(0)
        return keras.Sequential(
            [
                layers.RandomRotation(0.3),
                layers.RandomZoom((0.5, 1)),
                layers.RandomShear(0.2, 0.2),
                layers.RandomTranslation(0.9, 0.9),
                layers.RandomZoom(0.5, fill_mode="constant"),
            ]
        )

    images = images[:, :, :13]
    expected = build_augmentation()(images, training=True)
    augmentation = build_augmentation()
    optimize_augmentation(augmentation)
    assert [isinstance(layer.backend, CompiledWarpBackend) for layer in augmentation.layers] == [True] * 4 + [False]
    np.testing.assert_allclose(augmentation(images, training=True), expected, atol=0.01)
