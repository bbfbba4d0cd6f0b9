"""The exercise kit: write your own backward pass, have it checked, and train with it."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
