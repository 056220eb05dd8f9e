"""Pretrained backbones: their architectures and checkpoints, and the feature cache for frozen ones."""
