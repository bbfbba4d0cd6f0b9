"""Small neural networks, trained by the delta rule and by autograd.

The public names are listed in __init__.pyi. Each loads on first use, so that importing the package costs
nothing, and `retroprop --help` needs no torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
