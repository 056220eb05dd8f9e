"""The implementations of the `pneumo` commands, one module for each."""
