"""Turning a simplified graph into kernels, loops and branches.

A value stays a formula, and so is computed inside the kernel that uses it, until it is needed
twice, by an operation that reads memory, or as a result.
"""

import collections
from collections.abc import Sequence
from typing import TypeAlias

from ranvier.backends.native.abi import host_key
from ranvier.backends.native.compiler.schedule import (
    lower_indexed,
    lower_layout,
    lower_quantized,
    lower_sums,
    lower_systems,
    lower_winograd,
    order,
)
from ranvier.backends.native.compiler.schedule.builder import BlockBuilder, buffer_of, view_of
from ranvier.backends.native.compiler.schedule.formula import (
    Formula,
    apply,
    constant,
    in_buffer,
    loaded,
    views_of,
)
from ranvier.backends.native.compiler.schedule.lower_sums import reads_in_place
from ranvier.backends.native.compiler.schedule.program import (
    Branch,
    Carry,
    Fence,
    HostCall,
    Loop,
    Program,
)
from ranvier.backends.native.compiler.schedule.recompute import PRODUCTS, with_less_kept
from ranvier.backends.native.compiler.schedule.remake import with_remade_images
from ranvier.backends.native.compiler.schedule.simplify import runs_on_host
from ranvier.backends.native.compiler.schedule.views import Buffer, Row, View, dense
from ranvier.core import dtypes, passes
from ranvier.core.graph import Equation, Graph, Var
from ranvier.core.spec import Spec

# Pairs of an input's number and that of the output which replaces it in the same memory.
Overwrites: TypeAlias = tuple[tuple[int, int], ...]

_RULES = {
    **lower_indexed.RULES,
    **lower_layout.RULES,
    **lower_quantized.RULES,
    **lower_sums.RULES,
    **lower_systems.RULES,
    **lower_winograd.RULES,
}
_VIEWS = ("reshape", "permute", "windows")

# Each operation copies its operands' steps, so a limit keeps lowering linear in the graph.
_LONGEST_FORMULA = 48

# A dot with more columns reads its left factor so often that a compact copy pays.
_NARROW_DOT = 256

_CACHED_BYTES = 1 << 20


def lower(graph: Graph, overwrites: Overwrites, *, fused: bool) -> Program:
    """The program for `graph`. Its buffers' slots are the inputs and then the outputs."""
    specs = graph.input_specs + graph.output_specs
    buffers = [Buffer(spec.nbytes, slot) for slot, spec in enumerate(specs)]
    builder, count = BlockBuilder(), len(graph.inputs)
    inputs, targets, state = buffers[:count], buffers[count:], []
    for old, new in overwrites:
        assert specs[old] is specs[count + new], f"output {new} cannot overwrite input {old}"
        if graph.outputs[new] is graph.inputs[old]:
            targets[new] = inputs[old]
        else:
            targets[new] = Buffer(specs[old].nbytes, is_state=True)
            state.append(Carry(inputs[old], targets[new], specs[old]))
    _Lowering(builder, graph, fused).run(list(map(in_buffer, inputs, specs)), targets)
    results = [target for target in targets if target.slot is not None]
    return Program(builder.block, inputs, results, state)


def _count_uses(graph: Graph) -> collections.Counter[Var]:
    """How often each value's elements are asked for. More than once means in memory.

    Counts pass back through views. A value is then stored in the layout of the kernel that makes
    it, and can become that kernel's epilogue.
    """
    uses = collections.Counter(graph.outputs)
    for equation in reversed(graph.equations):
        name = equation.primitive.name
        count = uses[equation.outputs[0]] if name in _VIEWS else 2 if name in PRODUCTS else 1
        uses.update(dict.fromkeys(equation.inputs, count))
    return uses


def _narrow_dots_factors(graph: Graph) -> set[Var]:
    """The values that serve only as the left factors of narrow dots, through any views."""
    factors: set[Var] = set()
    others = set(graph.outputs)
    for primitive, inputs, outputs, _, _ in reversed(graph.equations):
        if primitive.name == "dot" and outputs[0].spec.shape[-1] <= _NARROW_DOT:
            factors.add(inputs[0])
            others.add(inputs[1])
        elif primitive.name in ("reshape", "permute") and outputs[0] not in others:
            factors.update(inputs)
        else:
            others.update(inputs)
    return factors - others


class _Lowering:
    """Lowers one graph into one block."""

    def __init__(self, builder: BlockBuilder, graph: Graph, fused: bool) -> None:
        self.builder = builder
        self.builder.is_cached = sum(spec.nbytes for spec in graph.input_specs) <= _CACHED_BYTES
        self.fused = fused
        if fused:
            graph = with_remade_images(lower_winograd.with_masked_borders(graph))
            graph = lower_layout.with_padded_joins(graph)
        uses = _count_uses(graph)
        self.graph = with_less_kept(graph, uses) if fused else graph
        self.uses = uses if self.graph is graph else _count_uses(self.graph)
        self.factors = _narrow_dots_factors(self.graph)

    def run(self, inputs: Sequence[Formula], targets: Sequence[Buffer]) -> None:
        builder, graph = self.builder, self.graph
        values = dict(zip(graph.inputs, inputs, strict=True))
        destinations: dict[Var, Buffer] = dict(zip(graph.outputs, targets, strict=True))
        pairs = list(zip(graph.outputs, targets, strict=True))
        state = order.versions(graph, [var for var, target in pairs if target.is_state])
        destinations |= {var: target for var, target in pairs if target.is_state}
        graph = order.reorder(graph, state) if self.fused else graph
        for equation, dying in zip(graph.equations, passes.last_uses(graph), strict=True):
            builder.scope = equation.origin.scope
            self._save_parts(equation, values)
            operands = [values[var] for var in equation.inputs]
            padded = lower_layout.padded_buffer(equation, operands)
            builder.destinations = [
                destinations.get(var)
                or (var not in state and padded)
                or Buffer(var.spec.nbytes, is_state=var in state)
                for var in equation.outputs
            ]
            results = self._equation(equation, operands)
            for var, value in zip(equation.outputs, results, strict=True):
                if not var.spec.size:
                    value = in_buffer(Buffer(0), var.spec)
                elif self._needs_memory(var, value, var in destinations):
                    value = builder.copy(value, destinations.get(var))
                values[var] = value
            for var in dying:
                del values[var]
        builder.scope = ""
        for var, target in pairs:
            builder.copy(values[var], target)

    def _save_parts(self, equation: Equation, values: dict[Var, Formula]) -> None:
        """Compute now the small values that would read a tensor after `equation` updates it."""
        operands = [values[var] for var in order.updated(equation)]
        sizes = {
            buffer_of(x): x.size for x in operands if x.view and buffer_of(x).size == x.spec.nbytes
        }
        for var, value in values.items() if sizes else ():
            read = [sizes[view.buffer] for view in views_of(value.steps) if view.buffer in sizes]
            if 2 * value.size <= max(read, default=-1):
                values[var] = self.builder.copy(value)

    def _needs_memory(self, var: Var, value: Formula, is_output: bool) -> bool:
        if not self.fused:
            return self.uses[var] > 0
        if var in self.factors and reads_in_place(self.builder, value):
            return False
        is_shared = self.uses[var] > 1 or is_output
        return not value.is_free and (is_shared or len(value.steps) > _LONGEST_FORMULA)

    def _equation(self, equation: Equation, operands: list[Formula]) -> Sequence[Formula]:
        name, specs = equation.primitive.name, [var.spec for var in equation.outputs]
        special = {
            "scan": self._scan,
            "while": self._while,
            "cond": self._cond,
            "barrier": self._barrier,
        }
        if name in special:
            return special[name](equation, operands)
        if runs_on_host(equation):
            results = self._results(equation)
            _call_host(self.builder, equation, operands, results)
            return results
        if not any(spec.size for spec in specs):
            return self._results(equation)
        if name == "check_index":
            return [self._check_index(equation, *operands)]
        if name in _RULES:
            lowered = _RULES[name](self.builder, specs[0], *operands, **equation.params)
            return [lowered] if isinstance(lowered, Formula) else lowered
        return [apply(name, specs[0].dtype, *operands)]

    def _results(self, equation: Equation) -> list[Formula]:
        return [self.builder.result(var.spec, i) for i, var in enumerate(equation.outputs)]

    def _check_index(self, equation: Equation, index: Formula) -> Formula:
        """If any index is out of range, have NumPy's kernel raise the error."""
        builder, size = self.builder, equation.params["size"]
        index = builder.reusable(index)
        wide = apply("convert", dtypes.int64, index)

        def number(value: int) -> Formula:
            return constant(value, wide.spec)

        if equation.params["wrap"] and dtypes.KINDS[index.dtype] == "i":
            is_negative = apply("lt", dtypes.bool_, wide, number(0))
            wrapped = apply("add", dtypes.int64, wide, number(size))
            wide = apply("select", dtypes.int64, is_negative, wrapped, wide)
        # As unsigned numbers, negative ones are too large as well.
        unsigned = [apply("bitcast", dtypes.uint64, x) for x in (number(size), wide)]
        outside = apply("le", dtypes.bool_, *unsigned)
        builder.destinations = [None]
        axes = tuple(range(len(index.shape)))
        failed = lower_sums.RULES["reduce"](builder, Spec((), bool), outside, op="max", axes=axes)
        report = BlockBuilder()
        _call_host(report, equation, [index], [in_buffer(Buffer(wide.spec.nbytes), wide.spec)])
        builder.block.append(Branch(builder.place(failed), report.block, []))
        return wide

    def _barrier(self, _: Equation, operands: list[Formula]) -> list[Formula]:
        results = [self.builder.in_memory(operand) for operand in operands]
        self.builder.block.append(Fence([], [buffer_of(result) for result in results]))
        return results

    def _cond(self, equation: Equation, operands: list[Formula]) -> list[Formula]:
        condition = self.builder.place(operands[0])
        inputs = [self.builder.reusable(operand) for operand in operands[1:]]
        results = self._results(equation)
        blocks = []
        for name in ("if_true", "if_false"):
            branch = BlockBuilder()
            _Lowering(branch, equation.params[name], self.fused).run(
                inputs, [*map(buffer_of, results)]
            )
            blocks.append(branch.block)
        self.builder.block.append(Branch(condition, *blocks))
        return results

    def _start_loop(
        self, equation: Equation, operands: list[Formula], carried: int
    ) -> tuple[BlockBuilder, list[Formula], list[Carry]]:
        """The builder of a loop's body, its constants and carries, and the carries' buffers."""
        builder, count = self.builder, equation.params["consts"]
        inputs = [builder.reusable(operand) for operand in operands[:count]]
        body = BlockBuilder(builder, {buffer_of(x) for x in inputs if x.view is not None})
        carries = []
        for index, first in enumerate(operands[count : count + carried]):
            inputs.append(builder.copy(first, buffer_of(builder.result(first.spec, index))))
            current = buffer_of(inputs[-1])
            following = Buffer(first.spec.nbytes, is_state=current.is_state)
            carries.append(Carry(current, following, first.spec))
        return body, inputs, carries

    def _while(self, equation: Equation, operands: list[Formula]) -> list[Formula]:
        body, inputs, carries = self._start_loop(equation, operands, len(equation.outputs))
        test, go_on = BlockBuilder(), Buffer(1)
        _Lowering(test, equation.params["test"], self.fused).run(inputs, [go_on])
        _Lowering(body, equation.params["body"], self.fused).run(inputs, [c.next for c in carries])
        self.builder.block.append(Loop(body.block, carries, go_on, test=test.block))
        return inputs[equation.params["consts"] :]

    def _scan(self, equation: Equation, operands: list[Formula]) -> list[Formula]:
        params, builder = equation.params, self.builder
        graph, length, carried = params["body"], params["length"], params["carries"]
        body, inputs, carries = self._start_loop(equation, operands, carried)
        finals, stacked = inputs[params["consts"] :], self._results(equation)[carried:]
        if not length:
            return finals + stacked
        counter = Buffer(dtypes.int64.itemsize)
        rows: list[Row] = []

        def row_of(whole: Formula) -> Formula:
            _, offset, (stride, *strides), _ = view_of(whole)
            is_dense = whole.view == dense(buffer_of(whole), whole.shape)
            # A lone row has the stride 0, but still has its size.
            step = whole.spec.nbytes // length if is_dense else stride * whole.dtype.itemsize
            rows.append(Row(buffer_of(whole), counter, step, is_dense))
            return loaded(
                View(rows[-1], offset, tuple(strides)), Spec(whole.shape[1:], whole.dtype)
            )

        inputs += [row_of(builder.in_memory(xs)) for xs in operands[len(inputs) :]]
        wanted = [i for i, var in enumerate(equation.outputs[carried:]) if self.uses[var]]
        outputs = [*graph.outputs[:carried], *[graph.outputs[carried + i] for i in wanted]]
        targets = [c.next for c in carries] + [buffer_of(row_of(stacked[i])) for i in wanted]
        graph = passes.prune(Graph(graph.inputs, graph.equations, outputs))
        _Lowering(body, graph, self.fused).run(inputs, targets)
        builder.block.append(
            Loop(body.block, carries, counter, length, params["reverse"], rows=rows)
        )
        return finals + stacked


def _call_host(
    builder: BlockBuilder, equation: Equation, operands: list[Formula], results: list[Formula]
) -> None:
    places = [builder.place(operand) for operand in operands]
    builder.block.append(HostCall(places, [*map(buffer_of, results)], host_key(equation)))
