"""The one way in which d2py's passes change a function, so that all of them keep layer names."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import tvm
from tvm import relax
from tvm_ffi import structural_equal

from d2py.graph.ir import Dataflow, operands
from d2py.graph.names import layer_names, named

Rule = Callable[[relax.Call, "Rewriter"], relax.Expr | None]


class Block:
    """Collects what a builder emits within a `with` statement.

    BlockBuilder's public way to open a block also opens a whole function. This is the one place
    that uses its private calls.
    """

    def __init__(self, builder: relax.BlockBuilder, dataflow: bool = True) -> None:
        self.builder, self.dataflow = builder, dataflow

    def __enter__(self) -> "Block":
        if self.dataflow:
            self.builder._begin_dataflow_block()
        else:
            self.builder._begin_binding_block()
        return self

    def __exit__(self, *_: object) -> None:
        self.lines = self.builder._end_block()

    def returning(self, result: relax.Expr) -> relax.Expr:
        """The body of a function: these lines, and then `result`."""
        return self.builder.normalize(relax.SeqExpr([self.lines], result))


class Rewriter:
    """Copies `main` line by line into a new function. See `rewrite` for the usual way to use it."""

    def __init__(self, mod: tvm.IRModule) -> None:
        self.mod = mod
        self.old = Dataflow(mod["main"])
        self.var: relax.Var | None = None  # the old variable whose line is being copied
        self.builder = relax.BlockBuilder(mod)
        self._new: dict[relax.Expr, relax.Expr] = {}
        self._values: dict[relax.Var, relax.Expr] = {}
        self._readers: Counter[relax.Expr] = Counter()
        self._keepable: relax.Expr | None = None  # the line being copied, if its type is as it was
        self._names: tuple[str, ...] = ()
        self._returned = set(self.old.outputs)
        self._results: list[relax.Expr] = []

    def value(self, expr: relax.Expr) -> relax.Expr:
        """What a variable of the new function is bound to; anything else stands for itself."""
        return self._values.get(expr, expr)

    def has_one_user(self, var: relax.Expr) -> bool:
        """Whether only one line reads this variable of the new function."""
        return self._readers[var] <= 1

    def new(self, old: relax.Expr) -> relax.Expr:
        """An expression of the old function, in terms of the new function's variables."""
        if isinstance(old, relax.Call):
            args = [self.new(arg) for arg in old.args]
            return relax.Call(old.op, args, old.attrs, old.ty_args, old.span)
        if isinstance(old, relax.Tuple):
            return relax.Tuple([self.new(field) for field in old.fields])
        if isinstance(old, relax.TupleGetItem):
            return relax.TupleGetItem(self.new(old.tuple_value), old.index)
        return self._new.get(old, old)

    def replace(self, old: relax.Var, new: relax.Expr) -> None:
        """Makes the later readers of `old` read `new`."""
        self._new[old] = new
        self._readers[new] += len(self.old.users[old])
        if old in self._returned:
            self._readers[new] += 1

    def emit(self, expr: relax.Expr, *names: str) -> relax.Expr:
        """Binds `expr`, innermost call first. Calls that have no name yet get `names`,
        which default to those of the line being copied."""
        names = names or self._names
        if expr.same_as(self._keepable) and (expr.span or not names):
            # Under its old variable, so that the lines that read it need no new type inference.
            self.builder.emit_normalized(relax.VarBinding(self.var, expr))
            self._values[self.var], self._keepable = expr, None
            return self.var
        if isinstance(expr, relax.Tuple):
            return relax.Tuple([self.emit(field, *names) for field in expr.fields])
        if isinstance(expr, relax.TupleGetItem):
            source = self.emit(expr.tuple_value, *names)
            if isinstance(source, relax.Tuple):
                return source.fields[expr.index]
            expr = relax.TupleGetItem(source, expr.index)
        elif isinstance(expr, relax.Call):
            # Arguments go first: TVM drops the span of a call that it has to flatten itself.
            args = [self.builder.normalize(self.emit(arg, *names)) for arg in expr.args]
            call = relax.Call(expr.op, args, expr.attrs, expr.ty_args, expr.span)
            expr = call if expr.span else named(call, *names)
        else:
            return expr
        var = self.builder.emit(expr)
        self._values[var] = self.builder.lookup_binding(var)
        return var

    def copy(self, *rules: Rule) -> None:
        """Copies every line. The first rule that returns an expression for a call replaces it."""
        for var, value in self.old.values.items():
            self.var, self._names = var, layer_names(value)
            reads = operands(value)
            is_changed = not all(self.new(read).same_as(read) for read in reads)
            copied, self._keepable = self.new(value) if is_changed else value, None
            if isinstance(copied, relax.Call):
                copied = self.builder.normalize(copied) if is_changed else copied
                if isinstance(var, relax.DataflowVar) and structural_equal(copied.ty, var.ty):
                    self._keepable = copied
                proposals = (rule(copied, self) for rule in rules)
                copied = next((found for found in proposals if found is not None), copied)
            result = self.emit(copied)
            # A line that turns out to be one of its own operands no longer reads it.
            is_line = not result.same_as(copied) or isinstance(value, relax.Call)
            if is_line and any(self.new(read).same_as(result) for read in reads):
                self._readers[result] -= 1
            self.replace(self.var, result)
        self.var, self._names, self._keepable = None, (), None
        self._results = [self.new(output) for output in self.old.outputs]

    def returns(self, results: Sequence[relax.Expr]) -> None:
        """Makes the new function return `results` in place of the old outputs."""
        self._results = list(results)

    @contextmanager
    def function(self, params: Sequence[relax.Var] | None = None) -> Iterator["Rewriter"]:
        """Opens the new `main`. Once it closes, `self.mod` is the new module, less dead code."""
        main = self.mod["main"]
        params = list(main.params if params is None else params)
        self.builder.begin_scope(params)
        with Block(self.builder) as block:
            yield self
            results = self._results
            result = results[0] if len(results) == 1 else relax.Tuple(results)
            output = self.builder.emit_output(result)
        body = block.returning(output)
        self.builder.end_scope()
        func = relax.Function(params, body, is_pure=main.is_pure, attrs=main.attrs)
        self.builder.update_func(self.mod.get_global_var("main"), func)
        self.mod = relax.transform.DeadCodeElimination()(self.builder.get())


def rewrite(mod: tvm.IRModule, *rules: Rule) -> tvm.IRModule:
    """A copy of `mod` in which the rules have had one look at each call of `main`, in order.

    A rule gets a call whose arguments are already rewritten, and the `Rewriter`, whose `value`
    looks behind them. It returns a replacement, nested as deep as it likes, or None.
    """
    with Rewriter(mod).function() as rewriter:
        rewriter.copy(*rules)
    return rewriter.mod
