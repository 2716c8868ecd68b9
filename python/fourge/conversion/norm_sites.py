"""Finds where a block's source passes a norm's result to an MLP and to nothing else.

    h = self.norm(x)
    h = h * (1 + scale) + shift      # optional
    y = residual + self.mlp(h)

becomes `y = residual + self._norm_then_mlp("norm", "mlp", x, scale, shift)`.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

# Nothing here has an effect or is evaluated conditionally, so a norm can be moved past it.
_PLAIN_NODES = (
    ast.Name, ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.Constant, ast.BinOp, ast.UnaryOp,
    ast.operator, ast.unaryop, ast.expr_context,
)  # fmt: skip
# With these, a variable can be read where its name does not stand, or later than it stands.
_INDIRECT_NAMES = {"locals", "vars", "eval", "exec"}
_CLOSURES = (
    ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.GeneratorExp,
    ast.Global, ast.Nonlocal,
)  # fmt: skip


@dataclass(frozen=True)
class Site:
    """The names of two children of a block."""

    norm: str
    mlp: str


def child_call(node: ast.AST) -> tuple[str, ast.expr] | None:
    match node:
        case ast.Call(ast.Attribute(ast.Name("self"), child), [argument], []):
            return None if isinstance(argument, ast.Starred) else (child, argument)
    return None


def mentions(node: ast.AST, name: str) -> list[ast.Name]:
    return [found for found in ast.walk(node) if isinstance(found, ast.Name) and found.id == name]


def _is_plain(node: ast.AST, but: ast.AST | None = None) -> bool:
    match node:
        case _ if node is but:
            return True
        case ast.Call(ast.Attribute(value, "unsqueeze"), [ast.Constant()], []):
            return _is_plain(value, but)
    return isinstance(node, _PLAIN_NODES) and all(_is_plain(part, but) for part in ast.iter_child_nodes(node))


def _overwrites(statement: ast.stmt, name: str) -> bool:
    match statement:
        case ast.Assign([ast.Name(target)]):
            return target == name
    return False


class _Rewriter:
    def __init__(self, function: ast.FunctionDef, mlps: frozenset[str]) -> None:
        self._function, self._mlps = function, mlps

    def _is_unread_after(self, name: str, statement: ast.stmt, following: list[ast.stmt]) -> bool:
        if _overwrites(statement, name):
            return True
        for later in following:
            if found := mentions(later, name):
                return _overwrites(later, name) and len(found) == 1
        last_line = statement.end_lineno or statement.lineno
        return all(mention.lineno <= last_line for mention in mentions(self._function, name))

    def _mlp_call(self, statement: ast.stmt) -> ast.Call | None:
        """The MLP's call, if the rest of the statement is plain arithmetic."""
        match statement:
            case ast.Assign([ast.Name()], value) | ast.Return(ast.expr() as value):
                for node in ast.walk(value):
                    called = child_call(node)
                    if isinstance(node, ast.Call) and called and called[0] in self._mlps:
                        return node if _is_plain(value, but=node) else None
        return None

    def _fuse_at(self, body: list[ast.stmt], end: int) -> Site | None:
        """Follows the argument of an MLP in `body[end]` back to a norm, through the statements before it."""
        call = self._mlp_call(body[end])
        if call is None:
            return None
        start, dropped = end, []

        def defined(value: ast.expr) -> ast.expr:
            nonlocal start
            if isinstance(value, ast.Name) and start and _overwrites(before := body[start - 1], value.id):
                assert isinstance(before, ast.Assign)
                start -= 1
                dropped.append(value.id)
                return before.value
            return value

        value, modulation = defined(call.args[0]), []
        match value:
            case ast.BinOp(
                ast.BinOp(normed, ast.Mult(), ast.BinOp(ast.Constant(1), ast.Add(), scale)), ast.Add(), shift
            ):
                value, modulation = defined(normed), [scale, shift]
        norm, mlp = child_call(value), child_call(call)
        if norm is None or mlp is None or not all(map(_is_plain, [norm[1], *modulation])):
            return None
        for name in dropped:
            reads = [found for found in mentions(body[end], name) if isinstance(found.ctx, ast.Load)]
            if len(reads) > len(mentions(call, name)) or any(mentions(part, name) for part in modulation):
                return None
            if not self._is_unread_after(name, body[end], body[end + 1 :]):
                return None
        call.func = ast.Attribute(ast.Name("self", ast.Load()), "_norm_then_mlp", ast.Load())
        call.args = [ast.Constant(norm[0]), ast.Constant(mlp[0]), norm[1], *modulation]
        body[start:end] = [ast.copy_location(ast.Pass(), statement) for statement in body[start:end]]
        return Site(norm[0], mlp[0])

    def sites(self, body: list[ast.stmt]) -> Iterator[Site]:
        """Loops and `try` are not entered, since they could carry a value to an unexpected line."""
        for index, statement in enumerate(body):
            if isinstance(statement, ast.If):
                yield from self.sites(statement.body)
                yield from self.sites(statement.orelse)
            elif site := self._fuse_at(body, index):
                yield site


def has_indirect_reads(function: ast.FunctionDef) -> bool:
    return any(
        isinstance(node, _CLOSURES) or (isinstance(node, ast.Name) and node.id in _INDIRECT_NAMES)
        for statement in function.body
        for node in ast.walk(statement)
    )


def rewrite(function: ast.FunctionDef, mlps: frozenset[str]) -> list[Site]:
    """Changes each site of these MLPs in place."""
    return [] if has_indirect_reads(function) else list(_Rewriter(function, mlps).sites(function.body))
