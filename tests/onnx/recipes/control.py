"""Recipes for branches, loops, local functions and sequences.

A branch or a function runs once, so it may use any recipe. What a loop carries changes from trip to
trip, so it only goes through exact operators that are defined for all values.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from .draws import ALL, BOOL, F32, F64, I32, I64, DType, element, require
from .graph import FUNCTION, LOCAL_DOMAIN, Graph, free_names, port, recipe
from .oracles import Value

MAX_DEPTH, MAX_TRIPS = 2, 5
CARRIED = [F32, F64, I32, I64]
Ports = Sequence[onnx.ValueInfoProto]


def body(g: Graph, inputs: Ports, outputs: Sequence[tuple[str, DType]]) -> onnx.GraphProto:
    """An output must come from a node of the body itself, and only once."""
    made = {name for node in g.nodes for name in node.output}
    ports = []
    for name, dtype in outputs:
        ports.append(port(name if name in made else g.emit("Identity", name), dtype, None))
        made.discard(name)
    return helper.make_graph(g.nodes, g.name(), inputs, ports)


def random_subgraph(g: Graph) -> Graph:
    require(g.depth < MAX_DEPTH)
    inner = g.subgraph()
    for _ in range(g.between(1, 2)):
        inner.grow(g.choice(["If", "Loop", "Scan", FUNCTION]) if g.chance(0.15) else None)
    return inner


def total(g: Graph, x: str | Value) -> str:
    return g.emit("ReduceSum", g.emit("Cast", x, to=element(F32)), keepdims=0)


def threshold(g: Graph) -> Value:
    return g.constant(np.array(g.between(-8, 8) + 0.125, F32))


@recipe("If")
def branch(g: Graph, op: str) -> None:
    if g.chance(0.3):
        condition = g.argument(g.array(BOOL, g.choice([[], [1]])))
    else:
        x = g.add("Cast", g.pick(ALL, exact=True, small=True), to=element(F32))
        condition = g.add("Greater", g.add("ReduceSum", x, keepdims=0), threshold(g))
    first, second = random_subgraph(g), random_subgraph(g)
    results = first.results[-g.between(1, 2) :]
    # The branches agree in their types, but seldom in their shapes.
    others = [second.pick([it.dtype], [it.rank]) for it in results]
    require(g.opset >= 11 or [it.shape for it in results] == [it.shape for it in others])
    node = g.node(
        op,
        condition,
        then_branch=body(first, [], [(it.name, it.dtype) for it in results]),
        else_branch=body(second, [], [(it.name, it.dtype) for it in others]),
        count=len(results),
    )
    g.commit([node], node.output, max(it.error for it in results + others))


def advance(g: Graph, state: str, like: Value, step: str) -> str:
    """The next state of a loop, of the same shape. The step is a scalar of the state's type."""
    for _ in range(g.between(1, 2)):
        form = g.between(0, 4 if g.depth <= MAX_DEPTH else 2)
        if form == 0:
            state = g.emit(g.choice(["Add", "Sub"]), state, step)
        elif form == 1:
            state = g.emit("Sub", g.like(like, g.narrower(like.shape), small=True), state)
        elif form == 2:
            state = g.emit("Add", g.emit(g.choice(["Abs", "Neg"]), state), like)
        elif form == 3:
            condition, branches = g.emit("Less", total(g, state), threshold(g)), {}
            for key in ("then_branch", "else_branch"):
                inner = g.subgraph()
                branches[key] = body(inner, [], [(advance(inner, state, like, step), like.dtype)])
            state = g.emit("If", condition, count=1, **branches)
        else:
            inner, trip, going, carried = g.subgraph(), g.name(), g.name(), g.name()
            inputs = [port(trip, I64, []), port(going, BOOL, []), port(carried, like.dtype, None)]
            outputs = [(going, BOOL), (advance(inner, carried, like, step), like.dtype)]
            trips, start = g.constant(np.array(g.between(0, 3))), g.constant(np.array(True))
            state = g.emit("Loop", trips, start, state, body=body(inner, inputs, outputs))
    return state


@recipe("Loop")
def loop(g: Graph, op: str) -> None:
    x = g.pick(CARRIED, range(4), exact=True, small=True)
    inner = random_subgraph(g) if g.chance(0.4) else g.subgraph()
    trip, going, state, history = (g.name() for _ in range(4))
    inputs = [port(trip, I64, []), port(going, BOOL, []), port(state, x.dtype, x.shape)]
    following = advance(inner, state, x, inner.emit("Cast", trip, to=element(x.dtype)))

    # A constant bounds the trips of each form, whatever the model's inputs are.
    form, limit = g.choice(["for", "while", "both"]), g.between(0, MAX_TRIPS)
    trips = None if form == "while" else g.constant(np.array(limit))
    if form != "for":
        going = inner.emit("Less", inner.emit("Cast", trip, to=element(F32)), bound(inner, limit))
        if g.chance():
            is_below = inner.emit("Less", total(inner, following), threshold(inner))
            going = inner.emit("And", going, is_below)
    if form == "both" and g.chance():
        trips = g.argument(np.array(g.choice([limit, 2, 2**63 - 1])))
    start = None if form == "for" else g.argument(np.array(g.chance(0.9)))

    initial, outputs = [x], [(going, BOOL), (following, x.dtype)]
    if g.opset >= 11 and g.chance():
        initial.append(g.like(x, [g.between(0, 2)], small=True))
        inputs.append(port(history, x.dtype, [None]))
        flat = inner.emit("Reshape", following, inner.constant(np.array([-1])))
        outputs.append((inner.emit("Concat", history, flat, axis=0), x.dtype))
    invariant = inner.results[-1:]
    outputs += [(state, x.dtype)] * g.between(0, 1) + [(it.name, it.dtype) for it in invariant]
    node = g.node(
        op, trips, start, *initial, body=body(inner, inputs, outputs), count=len(outputs) - 1
    )
    results = g.commit([node], node.output, sum(it.error for it in invariant))
    # Without a trip, the specification leaves the other axes of the stacked outputs open.
    require(all(it.shape[0] for it in results[len(initial) :]))


def bound(g: Graph, limit: int) -> Value:
    return g.constant(np.array(limit - 1, F32))


@recipe("Scan")
def scan(g: Graph, op: str) -> None:
    x = g.pick(CARRIED, range(1, 4), exact=True, empty=False, small=True)
    axis, shape = g.axis(x.rank), x.shape
    require((steps := shape.pop(axis)) <= 8)
    inner = random_subgraph(g) if g.chance(0.3) else g.subgraph()
    initial, state, item, step = g.like(x, shape, small=True), g.name(), g.name(), g.name()
    inputs = [port(state, x.dtype, shape), port(item, x.dtype, shape), port(step, x.dtype, [])]
    following = advance(inner, inner.emit("Add", state, item), initial, step)
    stacked = [(g.choice([state, item, following]), x.dtype, len(shape))] * g.between(0, 2)
    stacked += [(it.name, it.dtype, it.rank) for it in inner.results[-1:]]
    settings: dict[str, Any] = {
        "body": body(inner, inputs, [(following, x.dtype), *(it[:2] for it in stacked)]),
        "scan_input_axes": [axis, 0] if axis else None,
        "scan_input_directions": g.maybe(g.several(2, 0, 1)),
        "scan_output_axes": g.maybe([g.axis(rank + 1) for *_, rank in stacked]) or None,
        "scan_output_directions": g.maybe(g.several(len(stacked), 0, 1)) or None,
    }
    operands = [initial, x, g.like(x, [steps], small=True)]
    node = g.node(op, *operands, num_scan_inputs=2, count=1 + len(stacked), **settings)
    g.commit([node], node.output, sum(it.error for it in inner.results[-1:]))


@recipe(FUNCTION)
def function(g: Graph, _: str) -> None:
    """Calls a new function, whose nodes take some attributes from the call or from defaults."""
    inner = random_subgraph(g)
    given: list[onnx.AttributeProto] = []
    defaults: list[onnx.AttributeProto] = []
    for attribute in (it for node in inner.nodes for it in node.attribute):
        if not attribute.HasField("g") and g.chance(0.4):
            moved = onnx.AttributeProto()
            moved.CopyFrom(attribute)
            moved.name = g.name()
            (given if g.chance(0.7) else defaults).append(moved)
            reference = {"name": attribute.name, "type": attribute.type}
            attribute.CopyFrom(onnx.AttributeProto(ref_attr_name=moved.name, **reference))
    results, inputs, name = inner.results[-2:], free_names(inner.nodes), f"F{next(g.counter)}"
    opsets = [helper.make_opsetid("", g.opset), helper.make_opsetid(LOCAL_DOMAIN, 1)]
    outputs, declared = [it.name for it in results], [it.name for it in given]
    g.functions.append(
        helper.make_function(
            LOCAL_DOMAIN, name, inputs, outputs, inner.nodes, opsets, declared, defaults
        )
    )
    for _call in range(g.choice([1, 1, 2])):
        node = helper.make_node(name, inputs, [g.name() for _ in results], domain=LOCAL_DOMAIN)
        node.attribute.extend(given)
        g.commit([node], node.output, max(it.error for it in results))


def appending_loop(g: Graph, sequence: str, x: Value, trips: int) -> str:
    inner, trip, going, carried = g.subgraph(), g.name(), g.name(), g.name()
    item = inner.emit("Add", x, inner.emit("Cast", trip, to=element(x.dtype)))
    longer = inner.emit("SequenceInsert", carried, item)
    graph = body(inner, [port(trip, I64, []), port(going, BOOL, [])], [(going, BOOL)])
    for ports, name in [(graph.input, carried), (graph.output, longer)]:
        ports.append(helper.make_tensor_sequence_value_info(name, element(x.dtype), None))
    limit, start = g.constant(np.array(trips)), g.constant(np.array(True))
    return g.emit("Loop", limit, start, sequence, body=graph)


@recipe("""ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty SequenceErase
    SequenceInsert SequenceLength SplitToSequence""")
def sequences(outer: Graph, op: str) -> None:
    """Makes a sequence, edits it, and reads tensors from it. One of those steps is the operator."""
    x, g = outer.pick(ALL, range(1, 4)), outer.subgraph()
    axis, makers = g.axis(x.rank), ["SequenceConstruct", "SequenceEmpty", "SplitToSequence"]
    maker, is_ragged = op if op in makers else g.choice(makers), g.chance()

    def item() -> Value:
        shape = x.shape
        shape[axis] = g.between(0, 3) if is_ragged else shape[axis]
        return g.like(x, shape)

    def position(low: int, high: int) -> Any:
        return np.array(g.between(low, high), g.choice([I32, I64]))

    may_insert = True
    if maker == "SequenceEmpty":
        length, sequence = 0, g.emit(maker, dtype=element(x.dtype))
    elif maker == "SequenceConstruct":
        length = g.between(1, 3)
        sequence = g.emit(maker, x, *(item() for _ in range(length - 1)))
    else:
        extent, size = x.shape[axis], g.between(1, 3)
        cut = g.between(0, extent)
        forms: list[tuple[Any, int]] = [(size, -(-extent // size)), ([cut, extent - cut], 2)]
        split, length = g.choice([(None, extent), *forms])
        keepdims = g.flag() if split is None else None
        sequence = g.emit(maker, x, split=split, axis=axis, keepdims=keepdims)
        is_ragged, may_insert = keepdims != 0, keepdims != 0

    edits = ["SequenceInsert", "SequenceInsert", "SequenceErase", "Loop"]
    for edit in [g.choice(edits) for _ in range(g.between(0, 3))] + [op]:
        if edit == "SequenceInsert" and may_insert:
            place = g.maybe(position(-length, length))
            sequence, length = g.emit(edit, sequence, item(), place), length + 1
        elif edit == "SequenceErase" and length:
            place = g.maybe(position(-length, length - 1))
            sequence, length = g.emit(edit, sequence, place), length - 1
        elif edit == "Loop" and may_insert and g.opset >= 13 and x.dtype in CARRIED:
            trips = g.between(0, 3)
            sequence, length = appending_loop(g, sequence, x, trips), length + trips

    outputs = [g.emit("SequenceLength", sequence)] if op == "SequenceLength" or not length else []
    if length and (op == "SequenceAt" or g.chance(0.3)):
        outputs.append(g.emit("SequenceAt", sequence, position(-length, length - 1)))
    if length:
        stack = int(not may_insert or (not is_ragged and g.chance()))
        along = g.axis(x.rank + may_insert) if stack else axis
        outputs.append(g.emit("ConcatFromSequence", sequence, axis=along, new_axis=stack))
    require(any(node.op_type == op for node in g.nodes))
    outer.commit(g.nodes, outputs)
