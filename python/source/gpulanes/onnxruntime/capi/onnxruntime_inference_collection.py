"""The classes that onnxruntime defines in its module of this name."""

from gpulanes.onnxruntime._session import InferenceSession
from gpulanes.onnxruntime._values import IOBinding, OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtValue"]
