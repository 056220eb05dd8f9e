"""Faster CPU implementations of layers for training. They require the TensorFlow backend."""
