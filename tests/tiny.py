"""Factories for models and jobs that train in about a second."""

from dataclasses import replace
from functools import partial

import keras
import numpy as np
from keras import layers

from pneumo_keras.data import load_dataset, make_split
from pneumo_keras.training import Hardware, Job, Recipe
from pneumo_keras.training.training_model import compile_training_model

TWO_DEVICES = Hardware(devices=("CPU:0", "CPU:1"))  # logical devices, which conftest.py creates


def build_classifier(*hidden_layers, shape=(16, 16, 3)):
    """Build a binary classifier that applies `hidden_layers` in sequence."""
    x = inputs = keras.Input(shape)
    for layer in (layers.Rescaling(1 / 255), *hidden_layers, layers.Flatten(), layers.Dense(1, activation="sigmoid")):
        x = layer(x)
    return keras.Model(inputs, x)


def create_conv_block(filters=4, dropout=0.2):
    """Create the sequence of layers that the CPU optimizations fuse."""
    return [
        layers.Conv2D(filters, 3, padding="same"),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.MaxPooling2D(2),
        layers.Dropout(dropout),
    ]


def create_tiny_job(build_model=lambda: build_classifier(*create_conv_block()), seed=0, **recipe_arguments):
    """Create a job on the synthetic dataset, with one epoch by default."""
    dataset = load_dataset("demo")
    recipe = replace(Recipe(optimizer=keras.optimizers.Adam(1e-2), epochs=1), **recipe_arguments)
    return Job("tiny", build_model, recipe, dataset, make_split(dataset, "official", seed))


def compile_job(job):
    """Return the compiled `TrainingModel` of `job`, without the feature cache."""
    with job.hardware.scope():
        model, augmentation = job.build()
        if augmentation is not None:
            augmentation(keras.Input((*model.input_shape[1:3], 1)))
        return compile_training_model(job, model, augmentation, parts=None)


def create_stateful_job():
    """Create a job whose result depends on its callbacks' `wait` counters: no epoch improves by `min_delta`."""
    return create_tiny_job(
        epochs=12,
        class_weights=True,
        augmentation=lambda: keras.Sequential([layers.RandomRotation(0.05), layers.RandomFlip("horizontal")]),
        callbacks=[
            keras.callbacks.EarlyStopping(min_delta=10, patience=5, restore_best_weights=True),
            keras.callbacks.ReduceLROnPlateau(min_delta=10, patience=2, factor=0.5),
        ],
    )


def create_frozen_job(**recipe_arguments):
    """Create a job with a frozen backbone and one view, which trains on the feature cache."""

    def build_model():
        return build_classifier(layers.Conv2D(4, 3, trainable=False))

    return create_tiny_job(build_model, views=[partial(np.flip, axis=2)], **recipe_arguments)
