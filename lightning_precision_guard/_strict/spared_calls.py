"""Finds the calls in a statement that can be made before the rest of it, so that a pin need not cover them.

In ``distances(self.net(x), y)`` the network can stay fast that way.
"""

import ast
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

# What is inside these runs later, repeatedly, or only under a condition.
_NOT_AT_ONCE = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.IfExp, ast.BoolOp)
HAVE_VALUES = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Return, ast.Expr)


def calls_in(statement: ast.stmt) -> Iterator[ast.Call]:
    """Yield the calls inside a statement's value that can be spared, each before those that it holds."""
    value = statement.value if isinstance(statement, HAVE_VALUES) else None
    if value is None or any(isinstance(part, ast.NamedExpr) for part in ast.walk(value)):
        return
    pending: list[ast.AST] = [value]
    for node in pending:
        if isinstance(node, ast.Call) and node is not value:
            yield node
        if not isinstance(node, _NOT_AT_ONCE):
            pending += ast.iter_child_nodes(node)


def spellings_in(text: str) -> list[str]:
    """Return the spelling of each call that can be spared in some statements."""
    with suppress(SyntaxError):
        return [ast.unparse(call) for statement in ast.parse(text).body for call in calls_in(statement)]
    return []


def replace(statement: ast.stmt, spellings: Collection[str], replacement: Callable[[ast.Call], ast.expr]) -> None:
    """Replace the calls that have these spellings, in the order in which they are written."""
    chosen = [call for call in calls_in(statement) if ast.unparse(call) in spellings]

    class Replacer(ast.NodeTransformer):
        """Replaces the chosen calls."""

        def visit_Call(self, node: ast.Call) -> ast.AST:
            return replacement(node) if node in chosen else self.generic_visit(node)

    Replacer().visit(statement)
