"""Recipes for element-wise operators and reductions."""

from __future__ import annotations

import numpy as np

from .draws import ALL, BOOL, FLOATS, I32, I64, element, require, schema
from .graph import Graph, recipe
from .oracles import Value, largest

STEPS = "Ceil Floor Round Shrink Sign ThresholdedRelu"
COMPARISONS = "Equal Greater GreaterOrEqual Less LessOrEqual"


def coefficients(g: Graph, op: str) -> dict[str, float | None]:
    names = sorted({"alpha", "beta", "gamma", "bias", "lambd"} & {*schema(op, g.opset).attributes})
    return {name: g.maybe(g.choice([0.25, 0.5, 1.0, 2.0]), 0.7) for name in names}


def squeeze_into(g: Graph, x: Value, low: float, high: float) -> Value:
    """Scales and shifts floats so that they lie in an interval."""
    if ((x.array >= low) & (x.array <= high)).all():
        return x
    scale = (high - low) / 2 / max(1, largest(x.array))
    x = g.add("Mul", x, np.array(scale, x.dtype))
    return g.add("Add", x, np.array((high + low) / 2, x.dtype))


@recipe(f"""Abs Asinh Atan BitwiseNot Celu Cos Elu Erf HardSigmoid HardSwish Identity LeakyRelu Mish
    Neg Not Relu Selu Sigmoid Sin Softplus Softsign Swish Tanh {STEPS}""")
def unary(g: Graph, op: str) -> None:
    types = g.types(op, among=FLOATS if op in ("Erf", "Shrink") else ALL)
    g.add(op, g.pick(types, exact=op in STEPS.split()), **coefficients(g, op))


@recipe("Acos Acosh Asin Atanh Cosh Exp Log Reciprocal Sinh Sqrt Tan")
def unary_with_domain(g: Graph, op: str) -> None:
    domains = dict.fromkeys(["Acos", "Asin", "Atanh"], (-0.9, 0.9))
    domains |= dict.fromkeys(["Log", "Reciprocal", "Sqrt"], (0.25, 8))
    low, high = (domains | {"Acosh": (1.25, 8), "Tan": (-1.3, 1.3)}).get(op, (-4, 4))
    g.add(op, squeeze_into(g, g.pick(g.types(op)), low, high))


@recipe("Gelu")
def gelu(g: Graph, op: str) -> None:
    g.add(op, g.pick(g.types(op)), approximate=g.choice([None, "none", "tanh"]))


@recipe("IsInf IsNaN")
def classify(g: Graph, op: str) -> None:
    x = g.pick(g.types(op))
    special = g.rng.choice([np.nan, np.inf, -np.inf, 0, 0], x.shape)
    name = g.emit("Add", x, np.asarray(special, x.dtype))
    signs = {"detect_negative": g.flag(), "detect_positive": g.flag()} if op == "IsInf" else {}
    g.add(op, g.known(x.array + np.asarray(special, x.dtype), name), count=1, **signs)


@recipe(f"Add And BitwiseAnd BitwiseOr BitwiseXor Mul Or Sub Xor {COMPARISONS}")
def binary(g: Graph, op: str) -> None:
    is_exact = op in COMPARISONS.split()
    x = g.pick(g.types(op), exact=is_exact)
    twins = [it for it in g.results if (it.dtype, it.shape) == (x.dtype, x.shape)]
    twins = [it for it in twins if not (is_exact and it.error)]
    y = g.choice(twins) if twins and g.chance(0.4) else g.like(x, g.compatible(x.shape))
    g.add(op, *g.choice([(x, y), (y, x)]))


@recipe("Div Mod")
def divide(g: Graph, op: str) -> None:
    x = g.pick(g.types(op), exact=op == "Mod")
    divisor = g.array(x.dtype, g.compatible(x.shape))
    # The smallest integer divided by -1 overflows.
    has_minimum = x.dtype.kind == "i" and (x.array == np.iinfo(x.dtype).min).any()
    divisor[(divisor == 0) | (has_minimum & (divisor == -1))] = 3
    fmod = 1 if x.dtype.kind == "f" else g.flag()
    g.add(op, x, divisor, count=1, **({"fmod": fmod} if op == "Mod" else {}))


@recipe("Pow")
def power(g: Graph, op: str) -> None:
    x = g.pick(g.types(op), small=True)
    shape = g.compatible(x.shape)
    if x.dtype.kind != "f":
        most = int((8 * x.dtype.itemsize - 2) / np.log2(max(2, largest(x.array))))
        g.add(op, x, g.integers(shape, 0, most, g.choice([I32, I64])))
    elif g.chance():
        dtype = g.choice([x.dtype, I32, I64]) if g.opset >= 12 else x.dtype
        g.add(op, x, g.integers(shape, 0, 3).astype(dtype))
    else:
        g.add(op, squeeze_into(g, x, 0.5, 4), g.array(x.dtype, shape))


@recipe("BitShift")
def shift(g: Graph, op: str) -> None:
    x = g.pick(g.types(op))
    bits = g.integers(g.compatible(x.shape), 0, 8 * x.dtype.itemsize - 1, x.dtype)
    g.add(op, x, bits, direction=g.choice(["LEFT", "RIGHT"]))


@recipe("Max Mean Min Sum")
def variadic(g: Graph, op: str) -> None:
    x = g.pick(g.types(op))
    g.add(op, x, *(g.like(x, g.narrower(x.shape)) for _ in range(g.between(0, 3))))


@recipe("PRelu")
def prelu(g: Graph, op: str) -> None:
    x = g.pick(g.types(op), small=True)
    g.add(op, x, g.like(x, g.narrower(x.shape), small=True))


@recipe("Clip")
def clip(g: Graph, op: str) -> None:
    x = g.pick(g.types(op))
    low, high = (np.array(it) for it in np.sort(g.array(x.dtype, [2])))
    g.add(op, x, min=g.maybe(low, 0.7), max=g.maybe(high, 0.7))


@recipe("Where")
def where(g: Graph, op: str) -> None:
    if g.chance():
        x = g.pick(g.types(op, 1))
        g.add(op, g.array(BOOL, g.compatible(x.shape)), x, g.like(x, g.narrower(x.shape)))
    else:
        condition, dtype = g.pick([BOOL]), g.dtype(ALL)
        g.add(op, condition, *(g.array(dtype, g.narrower(condition.shape)) for _ in range(2)))


@recipe("Cast CastLike")
def cast(g: Graph, op: str) -> None:
    x, dtype = g.pick(ALL), g.choice(ALL)
    require(g.can_cast(x, dtype))
    if op == "Cast":
        g.add(op, x, to=element(dtype))
    else:
        g.add(op, x, g.array(dtype, g.shape(g.between(0, 2))))


@recipe("Dropout")
def dropout(g: Graph, op: str) -> None:
    ratio, mode = g.maybe(np.array(0.25, np.float32)), g.maybe(g.constant(np.array(False)))
    count = g.between(1, 2) if g.opset >= 12 else 1
    g.add(op, g.pick(g.types(op)), ratio=ratio, training_mode=mode, count=count)


@recipe("""ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare""")
def reduce(g: Graph, op: str) -> None:
    # The specification does not say how the other reductions round integers.
    is_rounded = op in ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMean")
    types = g.types(op, among=FLOATS if is_rounded else ALL)
    x = g.pick(types, empty=op != "ReduceMean")
    if op == "ReduceLogSum":
        x = squeeze_into(g, x, 0.25, 8)
    axes = g.maybe(g.axes(x.rank, 0), 0.8)
    g.add(op, x, axes=axes, keepdims=g.flag(), noop_with_empty_axes=g.maybe(1, 0.2))


@recipe("ArgMax ArgMin")
def search(g: Graph, op: str) -> None:
    x = g.pick(g.types(op), range(1, 5), exact=True)
    require(x.shape[axis := g.axis(x.rank)])
    g.add(op, x, axis=axis, keepdims=g.flag(), select_last_index=g.flag())


@recipe("Hardmax LogSoftmax Softmax")
def softmax(g: Graph, op: str) -> None:
    x = g.pick(g.types(op), range(1, 5), exact=op == "Hardmax")
    g.add(op, x, axis=g.axis(x.rank))


@recipe("CumProd CumSum")
def cumulative(g: Graph, op: str) -> None:
    x = g.pick(g.types(op), range(1, 5))
    axis = np.array(g.axis(x.rank), g.choice([I32, I64]))
    g.add(op, x, axis, exclusive=g.flag(), reverse=g.flag())
