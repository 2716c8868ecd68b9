"""Compiles a block's own forward pass again, with some of its calls made one.

A copy written here would differ from the installed model's with every release of its package.
"""

import ast
import functools
import inspect
import linecache
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import TypeVar

from fourge.conversion.norm_sites import Site, rewrite

T = TypeVar("T")


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested_code(constant)


def _compiled(tree: ast.Module, like: CodeType) -> CodeType | None:
    """The whole file is compiled, but never run: a function's code depends on the scopes around it."""
    module = compile(ast.fix_missing_locations(tree), like.co_filename, "exec", dont_inherit=True)
    place = like.co_qualname, like.co_firstlineno
    return next(
        (code for code in _nested_code(module) if (code.co_qualname, code.co_firstlineno) == place), None
    )


def _with_code(function: FunctionType, code: CodeType) -> FunctionType | None:
    """A copy of `function` and its decorators, with `code` innermost."""
    closure = function.__closure__ or ()
    if wrapped := getattr(function, "__wrapped__", None):
        inner = _with_code(wrapped, code) if isinstance(wrapped, FunctionType) else None
        if inner is None or not any(cell.cell_contents is wrapped for cell in closure):
            return None
        closure = tuple(CellType(inner) if cell.cell_contents is wrapped else cell for cell in closure)
        code = function.__code__
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    return copy


def rewritten(
    forward: object, change: Callable[[ast.FunctionDef], list[T]]
) -> tuple[FunctionType, list[T]] | None:
    """None if `change` finds no site, or there is no source that is certainly this function's."""
    if not isinstance(forward, FunctionType) or not isinstance(
        plain := inspect.unwrap(forward), FunctionType
    ):
        return None
    original = plain.__code__
    try:
        tree = ast.parse("".join(linecache.getlines(original.co_filename, plain.__globals__)))
    except SyntaxError:
        return None
    if original.co_varnames[:1] != ("self",) or _compiled(tree, original) != original:
        return None
    definition = next(
        (
            node
            for node in ast.walk(tree)
            if isinstance(node, ast.FunctionDef)
            and min([node.lineno, *(line.lineno for line in node.decorator_list)]) == original.co_firstlineno
        ),
        None,
    )
    sites = change(definition) if definition else []
    code = _compiled(tree, original) if sites else None
    function = _with_code(forward, code) if code and code.co_freevars == original.co_freevars else None
    return (function, sites) if function else None


@functools.cache
def fused_forward(forward: object, mlps: frozenset[str]) -> tuple[FunctionType, list[Site]] | None:
    return rewritten(forward, functools.partial(rewrite, mlps=mlps))
