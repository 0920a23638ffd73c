"""Recipes that add one random use of an operator to a graph. Each module registers its own."""

from . import control, elementwise, indexing, layers, quantisation, shapes, signals

__all__ = ["control", "elementwise", "indexing", "layers", "quantisation", "shapes", "signals"]
