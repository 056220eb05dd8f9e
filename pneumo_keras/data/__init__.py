"""Image decoding, datasets and splits.

No module here imports Keras, and the image decoder does not import pandas.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
