"""The inner modules of onnxruntime that libraries import.

These modules may be imported a second time under onnxruntime's name, so they define nothing
themselves and use no relative import.
"""

from gpulanes.onnxruntime.capi import onnxruntime_inference_collection, onnxruntime_pybind11_state

__all__ = ["onnxruntime_inference_collection", "onnxruntime_pybind11_state"]
