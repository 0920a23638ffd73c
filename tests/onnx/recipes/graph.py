"""A graph under construction, which knows the elements of each of its values.

Each node is evaluated as it is added, so a recipe can look at its operands and avoid whatever the
specification leaves undefined.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .draws import BOOL, F32, I64, Draws, DType, Types, element, require, schema
from .oracles import Array, Rejected, Value, evaluate, largest

# A name is for a value that is not evaluated on its own, such as a sequence.
Operand = Value | Array | str | None
Recipe = Callable[["Graph", str], object]
RECIPES: dict[str, Recipe] = {}
OPSETS = range(9, 27)
LOCAL_DOMAIN = "local"
# The name under which the recipe for local functions is registered.
FUNCTION = "function"


def recipe(operators: str) -> Callable[[Recipe], Recipe]:
    def register(function: Recipe) -> Recipe:
        RECIPES.update(dict.fromkeys(operators.split(), function))
        return function

    return register


def is_available(op: str, opset: int) -> bool:
    return op == FUNCTION or schema(op, opset) is not None


def free_names(nodes: Iterable[onnx.NodeProto], defined: Iterable[str] = ()) -> list[str]:
    """What the nodes and their subgraphs read from outside."""
    known, free = {"", *defined}, []
    for node in nodes:
        read = list(node.input)
        for body in (each.g for each in node.attribute if each.HasField("g")):
            own = [it.name for it in body.input] + [it.name for it in body.initializer]
            read += free_names(body.node, own)
        free += [name for name in read if name not in known]
        known.update(read, node.output)
    return list(dict.fromkeys(free))


def port(name: str, dtype: DType, shape: Sequence[int | str | None] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element(dtype), shape)


class Graph(Draws):
    def __init__(self, rng: np.random.Generator, opset: int) -> None:
        super().__init__(rng, opset)
        # A subgraph shares these with the model's graph.
        self.counter = itertools.count()
        self.values: dict[str, Value] = {}
        self.inputs: list[Value] = []
        self.weights: list[Value] = []
        self.functions: list[onnx.FunctionProto] = []
        # It has its own nodes and results, and may pick the results of the graphs around it.
        self.nodes: list[onnx.NodeProto] = []
        self.results: list[Value] = []
        self.outer: list[Value] = []
        self.depth = 0

    def subgraph(self) -> Graph:
        inner = copy.copy(self)
        inner.nodes, inner.results, inner.outer = [], [], self.outer + self.results
        inner.depth += 1
        return inner

    def name(self) -> str:
        return f"v{next(self.counter)}"

    def known(self, array: Array, name: str | None = None) -> Value:
        value = Value(name or self.name(), np.asarray(array))
        self.values[value.name] = value
        return value

    def input(self, array: Array) -> Value:
        self.inputs.append(self.known(array))
        return self.inputs[-1]

    def constant(self, array: Array) -> Value:
        if self.chance(0.3):
            tensor = numpy_helper.from_array(np.asarray(array))
            return self.known(array, self.emit("Constant", value=tensor))
        self.weights.append(self.known(array))
        return self.weights[-1]

    def computed_one(self) -> str:
        """An int64 scalar of 1 that comes from a layer, a search or an input."""
        if self.chance(0.25):
            return self.input(np.array(1)).name
        x = self.input(np.array([0.5, 1.0, 0.0], F32))
        if self.chance():
            return self.emit("ArgMax", x, keepdims=0)
        product = self.emit("MatMul", x, self.constant(np.array([1.0, 0.5, 0.25], F32)))
        return self.emit("Cast", product, to=element(I64))

    def argument(self, array: Array) -> Value:
        """The array as a constant, as an input, or as the result of a computation on an input."""
        if self.chance(0.55):
            return self.constant(array)
        if self.chance(0.6):
            return self.input(array)
        one, to = self.computed_one(), element(array.dtype)
        if array.dtype.kind == "f":
            name = self.emit("Mul", self.constant(array), self.emit("Cast", one, to=to))
        else:
            name = self.emit("Cast", self.emit("Mul", self.constant(array.astype(I64)), one), to=to)
        return self.known(array, name)

    def pick(
        self,
        types: Types,
        ranks: Sequence[int] = range(5),
        exact: bool = False,
        empty: bool = True,
        small: bool = False,
    ) -> Value:
        """An earlier result, which is cast and reshaped if need be, or else a new input.

        The flags say whether it must be exact, may be empty, and must have only small integers.
        """

        def fits(x: Value) -> bool:
            is_tame = largest(x.array) <= 64 and np.isfinite(x.array).all()
            needs_taming = small or x.dtype.kind == "f" or x.dtype not in types
            is_usable = (is_tame or not needs_taming) and x.array.size <= 2000
            return bool(is_usable and (empty or x.array.size) and not (exact and x.error))

        if (earlier := list(filter(fits, self.outer + self.results))) and self.chance(0.92):
            x = earlier[-1] if self.chance(0.75) else self.choice(earlier)
            if x.dtype not in types and self.can_cast(x, dtype := self.dtype(types)):
                x = self.add("Cast", x, to=element(dtype))
            if x.dtype in types and x.rank not in ranks and (x.array.size == 1 or 0 not in ranks):
                shape = self.factors(x.array.size, self.choice(ranks))
                if x.array.size or self.opset >= 14:
                    x = self.add("Reshape", x, shape=shape, allowzero=int(0 in shape))
            if x.dtype in types and x.rank in ranks:
                return x
        array = self.array(self.dtype(types), self.shape(self.choice(ranks), empty), small)
        return self.input(array) if self.chance(0.9) else self.constant(array)

    def can_cast(self, x: Value, dtype: DType) -> bool:
        if x.dtype.kind != "f" or dtype.kind == "f":
            return True
        return not x.error and (dtype == BOOL or dtype.kind == "i" or bool((x.array >= 0).all()))

    def like(self, x: Value, shape: Sequence[int], small: bool = False) -> Value:
        """Another operand of the same type."""
        return self.argument(self.array(x.dtype, shape, small))

    def node(self, op: str, *operands: Operand, count: int = 1, **named: Any) -> onnx.NodeProto:
        """The opset decides whether a named setting is an attribute, an input or left out."""
        definition, inputs, attributes = schema(op, self.opset), list(operands), {}
        require(definition)
        positions = {it.name: index for index, it in enumerate(definition.inputs)}
        for key, setting in named.items():
            versions = filter(None, (schema(op, opset) for opset in OPSETS))
            assert any(key in [*it.attributes, *(x.name for x in it.inputs)] for it in versions), (
                key
            )
            if setting is not None and key in definition.attributes:
                require(not isinstance(setting, list) or setting)
                attributes[key] = setting.tolist() if isinstance(setting, np.ndarray) else setting
            elif setting is not None and key in positions:
                inputs += [None] * (positions[key] + 1 - len(inputs))
                is_plain = isinstance(setting, int | list)
                inputs[positions[key]] = np.array(setting, I64) if is_plain else setting
        while inputs and inputs[-1] is None:
            inputs.pop()
        values = [self.argument(it) if isinstance(it, np.ndarray) else it for it in inputs]
        names = [it.name if isinstance(it, Value) else it or "" for it in values]
        return helper.make_node(op, names, [self.name() for _ in range(count)], **attributes)

    def emit(self, op: str, *operands: Operand, **named: Any) -> str:
        """Adds a node without evaluating it."""
        node = self.node(op, *operands, **named)
        self.nodes.append(node)
        return str(node.output[0])

    def add(self, op: str, *operands: Operand, **named: Any) -> Value:
        """Adds and evaluates a node, and returns its first output."""
        node = self.node(op, *operands, **named)
        return self.commit([node], node.output)[0]

    def commit(
        self, nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], error: float = 0.0
    ) -> list[Value]:
        """Adds nodes, which are evaluated together."""
        inputs = [self.values[name] for name in free_names(nodes)]
        require(all(it.alternative is None for it in inputs))
        ports = [port(it.name, it.dtype, it.shape) for it in inputs]
        unknown = [helper.make_empty_tensor_value_info(name) for name in outputs]
        model = self.model(helper.make_graph(nodes, "nodes", ports, unknown))
        results = evaluate(model, inputs, self.rng, error)
        self.nodes += nodes
        self.results += results
        self.values.update({it.name: it for it in results})
        return results

    def model(self, graph: onnx.GraphProto) -> onnx.ModelProto:
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(LOCAL_DOMAIN, 1)] if self.functions else []
        return helper.make_model(
            graph, opset_imports=opsets, functions=self.functions, ir_version=10
        )

    def grow(self, op: str | None = None, is_last: bool = False) -> None:
        """Applies a recipe until it is accepted.

        Only the model's last node may have results on which the two evaluators disagree. Otherwise
        an implementation could be right about each node, and yet agree with neither in the end.
        """
        op = op or self.choice([it for it in RECIPES if is_available(it, self.opset)])
        lists: list[list[Any]] = [self.nodes, self.results, self.inputs, self.weights]
        lists.append(self.functions)
        lengths = [len(it) for it in lists]
        for _ in range(8 if self.depth == 0 else 3):
            try:
                RECIPES[op](self, op)
                require(is_last or all(it.alternative is None for it in self.results))
                return
            except Rejected:
                for each, length in zip(lists, lengths, strict=True):
                    del each[length:]
        raise Rejected(f"no use of {op} was accepted")
