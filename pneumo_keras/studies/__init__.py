"""Studies: finding and running their notebooks, and the `Report` and `Results` classes that the notebooks use."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
