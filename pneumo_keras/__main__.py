"""Entry point of `python -m pneumo_keras`."""

import sys

from pneumo_keras.cli import main

sys.exit(main())
