"""Bundles: self-contained model directories, and the code that builds and runs them."""
