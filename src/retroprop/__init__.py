"""Small neural networks, trained by the delta rule and by autograd.

The public names are listed in __init__.pyi. Each loads on first use, so that importing the package costs
nothing, and `retroprop --help` needs no torch.
"""

import lazy_loader

from retroprop import display

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def _summary(thing: object) -> str | None:
    from retroprop.api.summaries import summary

    return summary(thing)


display.render = _summary
