"""Computes what a few nodes yield, with ONNX Runtime and with ONNX's reference evaluator.

Each result carries an estimate of how far a correct implementation may be from it. A result that
rounding could change by much is rejected, so that no case fails by chance.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from cases import is_close, nodes_of, open_session
from onnx.reference import ReferenceEvaluator

Array = np.ndarray[Any, Any]

# The errors that a case may have, without and with float16, relative to the largest magnitude.
TOLERANCES = {False: 2e-4, True: 3e-2}

# These operators give multiples of 1/4 without any rounding, if their inputs are such numbers.
EXACT = """Abs Add Cast CastLike Ceil CenterCropPad Clip Col2Im Compress Concat ConcatFromSequence
Constant ConstantOfShape CumSum DepthToSpace Dropout Expand EyeLike Flatten Floor Gather
GatherElements GatherND GlobalMaxPool Hardmax Identity If Loop MatMul Max MaxPool MaxUnpool Min Mod
Mul Neg OneHot Pad Range ReduceL1 ReduceMax ReduceMin ReduceSum Relu Reshape ReverseSequence Round
Scan Scatter ScatterElements ScatterND SequenceAt SequenceConstruct SequenceEmpty SequenceErase
SequenceInsert SequenceLength Sign Slice SpaceToDepth Split SplitToSequence Squeeze Sub Sum
TensorScatter Tile TopK Transpose Trilu Unique Unsqueeze Where And ArgMax Equal Greater Less NonZero
Not Shape Size"""

# The reference evaluator ignores attributes of these operators, or gets common uses wrong, so its
# answer does not count where ONNX Runtime has none.
UNRELIABLE_REFERENCE = """Attention AveragePool BatchNormalization Col2Im Conv ConvInteger
ConvTranspose GRU GlobalMaxPool Hardmax If LRN LSTM Loop LpNormalization LpPool MaxPool MaxUnpool
QLinearConv RNN RoiAlign Scan SequenceInsert TensorScatter Unique"""


class Rejected(Exception):
    """What was drawn is invalid, undefined or too sensitive to rounding, and is drawn again."""


@dataclass(eq=False)
class Value:
    name: str
    array: Array
    # The absolute error that rounding may cause. It is zero if the elements are exact.
    error: float = 0.0
    # The reference evaluator's answer, where it disagrees with ONNX Runtime's.
    alternative: Array | None = None

    @property
    def shape(self) -> list[int]:
        return list(self.array.shape)

    @property
    def rank(self) -> int:
        return self.array.ndim

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.array.dtype)


def largest(x: Array) -> float:
    x = x.astype(np.float64)
    return float(np.abs(x[np.isfinite(x)]).max(initial=0))


def attempt(load: Any, feed: dict[str, Array]) -> tuple[Any, list[Array]] | None:
    """An evaluator and its results, or nothing if it fails, which it may do with any exception."""
    try:
        with warnings.catch_warnings(action="ignore"):
            evaluator = load()
            return evaluator, [np.asarray(x) for x in evaluator.run(None, feed)]
    except Exception:  # noqa: BLE001
        return None


class Narrowed:
    """ONNX Runtime on float32 copies of the float64 inputs, for which it lacks many kernels."""

    def __init__(self, model: onnx.ModelProto) -> None:
        narrowed = copy.deepcopy(model)
        for port in narrowed.graph.input:
            if port.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE:
                port.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        self.session = open_session(narrowed.SerializeToString(), 1)

    def run(self, names: None, feed: dict[str, Array]) -> Any:
        narrow = {k: x.astype(np.float32) for k, x in feed.items() if x.dtype == np.float64}
        return self.session.run(names, feed | narrow)


def inferred_ports(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """The outputs' types by the specification, which the reference evaluator does not enforce."""
    try:
        return list(onnx.shape_inference.infer_shapes(model, True, True).graph.output)
    except onnx.shape_inference.InferenceError as error:
        raise Rejected(str(error)) from error


def has_inferred_shape(x: Value, port: onnx.ValueInfoProto) -> bool:
    tensor = port.type.tensor_type
    extents = [it.dim_value if it.HasField("dim_value") else None for it in tensor.shape.dim]
    return not tensor.HasField("shape") or (
        len(extents) == x.rank
        and all(a in (None, b) for a, b in zip(extents, x.shape, strict=True))
    )


def conform(x: Array, port: onnx.ValueInfoProto) -> Array:
    element = port.type.tensor_type.elem_type
    with warnings.catch_warnings(action="ignore"):
        return x.astype(onnx.helper.tensor_dtype_to_np_dtype(element)) if element else x


def evaluate(
    model: onnx.ModelProto, inputs: Sequence[Value], rng: np.random.Generator, error: float
) -> list[Value]:
    """The model's outputs. The given error is what arises inside its subgraphs and functions."""
    ports, feed = inferred_ports(model), {it.name: it.array for it in inputs}
    operators = {node.op_type for node in nodes_of(model.graph)}
    runtime = attempt(lambda: open_session(model.SerializeToString(), 1), feed)
    reference = attempt(lambda: ReferenceEvaluator(model), {k: x.copy() for k, x in feed.items()})
    if reference and len(reference[1]) != len(ports):
        reference = None
    is_reliable = not (model.functions or operators & set(UNRELIABLE_REFERENCE.split()))
    if not runtime and any(x.dtype == np.float64 for x in inputs):
        runtime = attempt(lambda: Narrowed(model), feed)
    if not (chosen := runtime or (reference if is_reliable else None)):
        raise Rejected("nothing can run it")
    evaluator = chosen[0]
    outputs = [Value(it.name, conform(x, it)) for it, x in zip(ports, chosen[1], strict=True)]

    if not runtime and not all(map(has_inferred_shape, outputs, ports)):
        raise Rejected("the reference evaluator's shape is wrong")

    arrays = [it.array for it in [*inputs, *outputs]]
    is_half = any(x.dtype == np.float16 for x in arrays)
    is_exact = operators <= set(EXACT.split()) and not error and not any(x.error for x in inputs)
    for it in outputs:
        if it.array.size > 20_000 or it.rank > 6:
            raise Rejected("it is too large")
        if it.dtype.kind == "f" and it.array.size:
            # Only a reduction of nothing has an infinity as its defined result.
            is_defined = np.isfinite(it.array) | (np.isinf(it.array) & (0 in map(np.size, arrays)))
            if not is_defined.all():
                raise Rejected("it is not finite")
            if not (is_exact and largest(it.array) <= 64 and not (it.array % 0.25).any()):
                it.error = error + (1e-3 if is_half else 1e-6) * max(1, largest(it.array))
    if any(it.error for it in inputs):
        add_sensitivity(evaluator, inputs, outputs, rng)
    for it in outputs:
        if it.error > TOLERANCES[is_half] / 4 * largest(it.array):
            raise Rejected("it is too sensitive to rounding")

    if runtime and reference:
        others = [conform(x, port) for x, port in zip(reference[1], ports, strict=True)]
        if not is_close(others, [it.array for it in outputs], TOLERANCES[is_half] / 4):
            for it, other in zip(outputs, others, strict=True):
                it.alternative = other
    return outputs


def add_sensitivity(
    evaluator: Any, inputs: Sequence[Value], outputs: Sequence[Value], rng: np.random.Generator
) -> None:
    """Moves the inputs by their errors in both directions, and adds the effect to the outputs'."""
    shifts = {x.name: x.error * rng.choice([-1, 1], x.shape) for x in inputs if x.error}
    for sign in (-1, 1):
        feed = {it.name: it.array for it in inputs}
        feed |= {k: np.asarray(feed[k] + sign * x, feed[k].dtype) for k, x in shifts.items()}
        if not (moved := attempt(lambda: evaluator, feed)):
            raise Rejected("rounding makes it invalid")
        for it, other in zip(outputs, moved[1], strict=True):
            if it.array.shape == other.shape and np.array_equal(it.array, other):
                continue
            if it.dtype.kind != "f" or it.array.shape != other.shape:
                raise Rejected("rounding changes a decision")
            if not (np.isfinite(other).all() and np.isfinite(it.array).all()):
                raise Rejected("rounding leaves the domain")
            it.error += largest(other.astype(np.float64) - it.array) / 2
