"""Grad-CAM heat maps: each region's contribution to the pneumonia logit, at the resolution of the last feature map."""

from functools import partial

import keras
import numpy as np

from pneumo_keras.training.backend import compile_value_and_gradient, create_predictor
from pneumo_keras.training.inference import BatchFunction, apply_with_progress_bar, convert_to_model_input
from pneumo_keras.training.model_graph import remove_sigmoid, split_at_feature_map


def create_grad_cam(model: keras.Model) -> BatchFunction:
    """Return a function from grayscale images of shape (count, height, width) to their heat maps, in logits.

    Each channel of the feature map is weighted by the logit's gradient, pooled over the map. Standard Grad-CAM keeps
    only positive values. These maps keep their sign, so that they also show the evidence against pneumonia.
    """
    backbone, head = split_at_feature_map(model)
    compute_features = create_predictor(backbone)
    example_features = np.zeros((1, *backbone.output_shape[1:]), "float32")
    compute_logits_and_gradients = compile_value_and_gradient(remove_sigmoid(head), example_features)

    def compute_heat_maps(pixels: np.ndarray) -> np.ndarray:
        features = compute_features(convert_to_model_input(model, pixels))
        _, gradients = compute_logits_and_gradients(features)
        channel_weights = gradients.sum(axis=(1, 2), keepdims=True)
        return (features * channel_weights).sum(axis=-1)

    return partial(apply_with_progress_bar, compute_heat_maps, model=model, description="Grad-CAM")
