"""The data and experiments of Rafael Alberto Moreno Parra's "Redes Neuronales, Parte 1" (2016)."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
