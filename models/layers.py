from .net import OneDnnLinear as Linear

__all__ = ["Linear"]
