"""Construction of pretrained backbones: an architecture whose weights are assigned from a checkpoint by name."""

from collections.abc import Callable
from functools import partial

import keras
import numpy as np
from keras import layers
from safetensors import SafetensorError
from safetensors.numpy import load_file

from pneumo_keras.messages import InputError
from pneumo_keras.training.backbones.architectures import apply_densenet, apply_efficientnet_b4, apply_resnet18
from pneumo_keras.training.backbones.weights import CHECKPOINTS, fetch_weights

ARCHITECTURES: dict[str, Callable[..., keras.KerasTensor]] = {
    "densenet121": partial(apply_densenet, blocks=(6, 12, 24, 16)),
    "densenet169": partial(apply_densenet, blocks=(6, 12, 32, 32)),
    "densenet201": partial(apply_densenet, blocks=(6, 12, 48, 32)),
    "efficientnet_b4": apply_efficientnet_b4,
    "resnet18": apply_resnet18,
}
PYTORCH_NAME_BY_KERAS_NAME = {
    "kernel": "weight",
    "bias": "bias",
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


def imagenet_scaling() -> keras.Layer:
    """Create the preprocessing layer that the ImageNet checkpoints expect.

    Returns:
        A `Rescaling` layer that normalizes RGB values from 0 to 255 with ImageNet's mean and standard deviation.
    """
    mean = np.array([0.485, 0.456, 0.406])
    std = np.array([0.229, 0.224, 0.225])
    return layers.Rescaling(scale=(1 / 255 / std).tolist(), offset=(-mean / std).tolist())


def load_backbone(
    name: str, side: int, *, trainable: bool = False, weights: str | None = "imagenet", **architecture_options: int
) -> keras.Model:
    """Build an ImageNet backbone without its classifier.

    Args:
        name: "densenet121", "densenet169", "densenet201", "efficientnet_b4" or "resnet18".
        side: The height and width of the input images, in pixels.
        trainable: Whether training updates the backbone's weights.
        weights: "imagenet" loads the pretrained checkpoint, and downloads it on first use. "generated" uses fixed
            random weights, for demos and tests. None builds only the layers, for inspection: `fit` rejects them.
        **architecture_options: `stages=N` truncates EfficientNet or ResNet after N stages.

    Returns:
        A model from normalized images of shape (batch_size, side, side, 3) to their last feature map. See
        `imagenet_scaling` for the normalization.

    Raises:
        InputError: If `name` or `weights` is unknown, or if the downloaded checkpoint is corrupt.
        WeightsUnavailableError: If the checkpoint cannot be downloaded.
    """
    if name not in ARCHITECTURES:
        raise InputError(f"Unknown backbone '{name}'. Choose from {', '.join(ARCHITECTURES)}.")
    if weights not in ("imagenet", "generated", None):
        raise InputError(f"weights must be 'imagenet', 'generated' or None, not {weights!r}.")
    images = keras.Input((side, side, 3))
    backbone = keras.Model(images, ARCHITECTURES[name](images, **architecture_options), name=name)
    if weights == "generated":
        _assign_random_kernels(backbone)
    elif weights == "imagenet":
        path = fetch_weights(name)
        try:
            _assign_checkpoint(backbone, load_file(path))
        except SafetensorError as error:
            raise InputError(f"The checkpoint is corrupt. Delete {path.resolve()} to download it again.") from error
        backbone.weights_revision = path.parent.name
    backbone.trainable = trainable
    repository, revision = CHECKPOINTS[name]
    backbone.weights_source = "generated" if weights == "generated" else f"{repository}@{revision or 'main'}"
    backbone.is_uninitialized = weights is None
    return backbone


def _assign_checkpoint(backbone: keras.Model, tensors: dict[str, np.ndarray]) -> None:
    """Assign every weight of `backbone` from `tensors`, which have PyTorch's names and axis order."""
    for layer in backbone.layers:
        for weight in layer.weights:
            value = tensors[f"{layer.name}.{PYTORCH_NAME_BY_KERAS_NAME[weight.name]}"]
            if value.ndim == 4:
                axes = (2, 3, 0, 1) if type(layer) is layers.DepthwiseConv2D else (2, 3, 1, 0)
                value = value.transpose(axes)
            weight.assign(value)


def _assign_random_kernels(backbone: keras.Model) -> None:
    """Apply He initialization with a fixed seed, without consuming Keras's global random state."""
    generator = np.random.default_rng(0)
    for layer in backbone.layers:
        if hasattr(layer, "kernel"):
            shape = layer.kernel.shape
            fan_in = np.prod(shape[:2] if type(layer) is layers.DepthwiseConv2D else shape[:3])
            layer.kernel.assign(generator.standard_normal(shape, "float32") * np.float32(np.sqrt(2 / fan_in)))
