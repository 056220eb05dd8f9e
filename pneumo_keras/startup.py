"""Interpreter settings for the processes that the package starts. Importing the package does not apply them."""

import gc
import sys


def optimize_startup() -> None:
    """Reduce the time that this process spends on imports and on building models."""
    # Keras allocates millions of long-lived objects, which the garbage collector would scan repeatedly.
    gc.set_threshold(50_000)
    # JupyterLab installs this optional module, which jsonschema takes two seconds to import. No notebook needs it.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
