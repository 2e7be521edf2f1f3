"""Reads a function's statements from its source, and compiles it again with some of them in strict blocks."""

import __future__

import ast
import copy
import linecache
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from . import spared_calls
from .casts import Strength
from .code_swaps import HELPERS, codes_in, counterpart
from .mark_registry import Place

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_HEADERS = {ast.If: "test", ast.While: "test", ast.For: "iter", ast.Match: "subject"}
_BLOCKS = ("body", "handlers", "cases", "orelse", "finalbody")
_READ_THE_FRAME = ("super", "locals", "vars", "dir", "eval", "exec")
# These two variables are deleted before the user's code goes on, so `locals()` never shows them.
_HELPER = "_precision_guard_helper_"
_VALUE = "_precision_guard_value_"
_DROP_VALUE = f"{_VALUE} = None; del {_VALUE}"
_SPARED = "_precision_guard_call_"


class Statement(NamedTuple):
    """A simple statement, or the header of a compound one."""

    place: Place
    last_line: int
    spelling: str
    returns: bool


class Edit(NamedTuple):
    """A statement to make strict, and how."""

    place: Place
    strength: Strength
    spared_calls: frozenset[str]


class Source:
    """The text from which a function's ``code`` was compiled."""

    def __init__(self, code: CodeType, text: str) -> None:
        self.code = code
        self._text = text
        self._top = self._parse().body

    @staticmethod
    @lru_cache(maxsize=256)
    def _read(file: str, code: CodeType) -> "Source":
        """Read the source that compiles to ``code``, or raise ``LookupError``.

        A failure is raised so that it is not cached. ``file`` is part of the cache's key, as code objects from
        different files can be equal.
        """
        for is_retry in (False, True):
            if is_retry:
                linecache.checkcache(file)
            with suppress(SyntaxError, ValueError):
                source = Source(code, "".join(linecache.getlines(file)))
                if source._matches():
                    return source
        raise LookupError(file)

    @staticmethod
    def of(code: CodeType) -> "Source | None":
        """Return the source of ``code``, or None unless compiling the file's text gives exactly this code."""
        try:
            return Source._read(code.co_filename, code)
        except LookupError:
            return None

    def _parse(self, whole: bool = False) -> ast.Module:
        """Parse the whole text, or only the top-level statement that holds the function."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python already showed these warnings at the import.
            tree = ast.parse(self._text)
        if not whole:
            not_after_code = [node for node in tree.body if _first_line(node) <= self.code.co_firstlineno]
            tree.body = not_after_code[-1:]
        return tree

    def _compile(self, tree: ast.Module) -> CodeType | None:
        """Compile a tree, and return the function's code in it, or None if it has none."""
        postponed_annotations = self.code.co_flags & __future__.annotations.compiler_flag
        flags = postponed_annotations | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = compile(tree, self.code.co_filename, "exec", flags, dont_inherit=True)
        return counterpart(self.code, module)

    def _matches(self) -> bool:
        """Return whether the text compiles to this code, either as a whole or as the top-level statement alone.

        A file is compiled whole and a notebook's cell statement by statement, and the bytecode can differ.
        """
        for whole in (True, False):
            code = self._compile(self._parse(whole))
            if code is not None and code == self.code and _lines(code) == _lines(self.code):
                return True
        return False

    def statements(self, code: CodeType) -> list[Statement]:
        """Return, in source order, the statements that can be made strict in ``code``.

        ``code`` is that of the function, or of one that it defines.
        """
        nodes = (node for top in self._top for node in ast.walk(top) if isinstance(node, _DEFINITIONS))
        own = [node for node in nodes if (node.name, _first_line(node)) == (code.co_name, code.co_firstlineno)]
        return [
            Statement(_place(node), _last_line(node), _spelling(node), isinstance(node, ast.Return))
            for definition in own
            for node in _statements_in(definition)
            if _can_be_strict(node)
        ]

    def compile(self, edits: Iterable[Edit]) -> CodeType:
        """Compile the function with these statements in strict blocks."""
        code = self._compile(_Rewriter(self.code.co_filename, edits).visit(self._parse()))
        assert code is not None
        return code


def spellings(text: str) -> list[str]:
    """Return the statements of a saved text as this version of Python spells them."""
    try:
        return [_spelling(node) for node in ast.parse(text).body]
    except (SyntaxError, ValueError):
        return []


def _lines(code: CodeType) -> list[Any]:
    """Return the line tables of the code and of all code in it. Python 3.10 ignores them when it compares code."""
    return [list(inner.co_lines()) for inner in codes_in(code)]


def _place(node: ast.stmt) -> Place:
    return node.lineno, node.col_offset


def _first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _last_line(node: ast.stmt) -> int:
    """Return the last line of a simple statement, or of a compound statement's header."""
    if not hasattr(node, "body") and not isinstance(node, ast.Match):
        return node.end_lineno or node.lineno
    return max(getattr(part, "end_lineno", 0) for part in _own_parts(node))


def _own_parts(node: ast.stmt) -> Iterator[ast.AST]:
    """Yield all AST nodes of a statement, except those in its nested blocks."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, (ast.stmt, ast.match_case)):
            yield from ast.walk(child)


def _statements_in(node: ast.AST) -> Iterator[ast.stmt]:
    """Yield the statements in a node's blocks at any depth, without the functions and classes that it defines."""
    for block in _BLOCKS:
        for child in getattr(node, block, ()):
            if isinstance(child, (*_DEFINITIONS, ast.ClassDef)):
                continue
            if isinstance(child, ast.stmt):
                yield child
            yield from _statements_in(child)


def _can_be_strict(node: ast.stmt) -> bool:
    """Return whether a statement, or its header, can go in a ``with`` block and still mean the same."""
    if hasattr(node, "body") and not isinstance(node, (*_HEADERS, ast.With)):
        return False
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):  # A docstring has to stay first.
        return False
    if isinstance(node, ast.While):  # The rewrite moves `else` into the loop, where a jump would hit the wrong loop.
        inner = (part for statement in node.orelse for part in ast.walk(statement))
        if any(isinstance(part, (ast.Break, ast.Continue)) for part in inner):
            return False
    # A strict block around a yield or an await would stay open while other code runs.
    pauses = (ast.Yield, ast.YieldFrom, ast.Await)
    return not any(isinstance(part, pauses) or getattr(part, "is_async", 0) for part in _own_parts(node))


def _only_binds(node: Any) -> bool:
    """Return whether all of the statement's arithmetic that can round lies in its value."""
    targets = [node.target] if hasattr(node, "target") else getattr(node, "targets", [])
    parts = [getattr(node, "op", None), *(part for target in targets for part in ast.walk(target))]
    return not any(isinstance(part, (ast.Subscript, ast.Call, ast.MatMult)) for part in parts)


def _spelling(node: Any) -> str:
    """Return a statement's text without layout or comments. A compound statement gives its header with ``pass``."""
    header = copy.copy(node)
    if isinstance(node, ast.Match):
        header.cases = [ast.match_case(ast.MatchAs(), None, [ast.Pass()])]
    elif hasattr(node, "body"):
        header.body = [ast.Pass()]
        header.orelse = []
    return ast.unparse(header)


def _needs_own_frame(value: ast.expr) -> bool:
    """Return whether an expression would mean something else in a lambda, as it binds a name or reads its frame."""
    parts = ast.walk(value)
    return any(isinstance(part, ast.NamedExpr) or getattr(part, "id", "") in _READ_THE_FRAME for part in parts)


def _import_helper(name: str) -> str:
    """Return the statement with which rewritten code imports one of its helpers."""
    return f"from {HELPERS} import {name} as {_HELPER}"


class _Rewriter(ast.NodeTransformer):
    """A transformer that puts chosen statements in strict blocks. Added nodes get the statement's line number."""

    def __init__(self, file: str, edits: Iterable[Edit]) -> None:
        self._file = file
        self._edits = list(edits)

    def visit(self, node: Any) -> Any:
        self.generic_visit(node)
        edits = [edit for edit in self._edits if isinstance(node, ast.stmt) and edit.place == _place(node)]
        if not edits:
            return node
        self._place = _place(node)
        self._strength = max(edit.strength for edit in edits)
        if isinstance(node, ast.While):
            return self._while_loop(node)
        if isinstance(node, ast.With):
            return self._with_statement(node)
        if type(node) in _HEADERS:
            return self._header(node, node, _HEADERS[type(node)])
        as_written = copy.deepcopy(node)
        if isinstance(node, spared_calls.HAVE_VALUES) and node.value:
            spared = frozenset.intersection(*(edit.spared_calls for edit in edits))
            return self._if_pinned(self._sparing(node, spared), [as_written])
        return self._if_pinned(self._block([node]), [as_written])

    def _if_pinned(self, strict: list[ast.stmt], as_written: list[ast.stmt]) -> list[ast.stmt]:
        """Return statements that choose between the two forms of a statement, as a copy of the code has no pins."""
        nodes = self._parse(
            f"try: {_import_helper('is_pinned')}\n"
            f"except ImportError: {_HELPER} = None\n"
            f"if {_HELPER} is not None and {_HELPER}({self._file!r}, {self._place}): del {_HELPER}\n"
            f"else: del {_HELPER}"
        )
        nodes[-1].body += strict
        nodes[-1].orelse += as_written
        return nodes

    def _sparing(self, node: Any, spared: frozenset[str]) -> list[ast.stmt]:
        """Rewrite a statement that has a value, and make the ``spared`` calls in it before its strict block."""
        before: list[ast.stmt] = []
        after: list[ast.stmt] = []

        def variable_for(call: ast.Call) -> ast.expr:
            name = f"{_SPARED}{len(before)}"
            before.extend(self._parse(f"{name} = _", call))
            after.extend(self._parse(f"{name} = None"))
            return self._expression(name)

        spared_calls.replace(node, spared, variable_for)
        return [*before, *self._statement_with_value(node), *after]

    def _while_loop(self, node: ast.While) -> ast.stmt:
        """Move a loop's test into its body, where it can be in a strict block on each turn."""
        loop: ast.While = self._parse("while True:\n if _: pass\n else: break")[0]
        branch = loop.body[0]
        assert isinstance(branch, ast.If)
        branch.test = node.test
        branch.body = node.body
        branch.orelse = node.orelse + branch.orelse
        loop.body = self._header(branch, branch, "test")
        return loop

    def _with_statement(self, node: ast.With) -> list[ast.stmt]:
        """Split a ``with`` into one for each item, as each is entered before the next is evaluated."""
        body = node.body
        for item in reversed(node.items):
            single = ast.copy_location(ast.With([item], body), node)
            body = self._header(single, item, "context_expr")
        return body

    def _statement_with_value(self, node: Any) -> list[ast.stmt]:
        """Rewrite an assignment, a ``return`` or a bare expression."""
        narrows = self._strength == Strength.NARROWS and not isinstance(node, ast.Expr)
        value = copy.deepcopy(node.value)
        if isinstance(node, ast.Assign) and all(isinstance(target, (ast.Tuple, ast.List)) for target in node.targets):
            value = self._expression("[*_]", value)  # It may be a generator, which has to run in the block.
        uses_value = copy.deepcopy(node)
        uses_value.value = self._expression(_VALUE)
        finish = [uses_value, *self._parse(_DROP_VALUE)]
        block = self._block([*self._evaluate(value, narrows), *finish] if narrows else [node])
        return self._unless_compiling(block, value, narrows, finish) if _only_binds(node) else block

    def _header(self, node: Any, owner: Any, field: str) -> list[ast.stmt]:
        """Rewrite a compound statement so that only its header's expression, ``owner.field``, is in a strict block."""
        value = getattr(owner, field)
        narrows = self._strength == Strength.NARROWS and isinstance(node, ast.For)
        setattr(owner, field, self._expression(_VALUE))
        bodies = [case.body for case in node.cases] if isinstance(node, ast.Match) else [node.body]
        for body in bodies:
            body[:0] = self._parse(_DROP_VALUE)
        if getattr(node, "orelse", None):
            node.orelse[:0] = self._parse(_DROP_VALUE)
        strict = self._unless_compiling(self._block(self._evaluate(value, narrows)), value, narrows, [])
        return [*self._if_pinned(strict, self._evaluate(value, narrows=False)), node, *self._parse(_DROP_VALUE)]

    def _evaluate(self, value: ast.expr, narrows: bool) -> list[ast.stmt]:
        """Return statements that compute ``value`` into a variable, and cast it back to 16 bits if ``narrows``."""
        text = f"{_VALUE} = _"
        if narrows:
            text += f"; {_import_helper('narrowed')}; {_VALUE} = {_HELPER}({_VALUE}); del {_HELPER}"
        return self._parse(text, value)

    def _unless_compiling(self, block: list[Any], value: ast.expr, narrows: bool, finish: list[Any]) -> list[ast.stmt]:
        """Return statements that run ``block`` in eager code, and call ``execution.evaluate`` in compiled code.

        Dynamo leaves the rest of a function uncompiled after a strict ``with``, but it resumes after a call.
        """
        if _needs_own_frame(value):
            return block
        overrides_casts = self._strength >= Strength.OVERRIDES_CASTS
        nodes = self._parse(
            f"from torch.compiler import is_compiling as {_HELPER}\n"
            f"if {_HELPER}():\n"
            f" {_import_helper('evaluate')}\n"
            f" {_VALUE} = {_HELPER}(lambda: _, {overrides_casts}, {narrows}); del {_HELPER}",
            value,
        )
        nodes[-1].body += copy.deepcopy(finish)
        nodes[-1].orelse = block
        return nodes

    def _block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        """Return statements that run ``body`` in a strict block."""
        opener = "strict_block" if self._strength == Strength.STRICT else "overriding_casts"
        nodes = self._parse(f"{_import_helper(opener)}\nwith {_HELPER}(): del {_HELPER}")
        nodes[-1].body += body
        return nodes

    def _expression(self, text: str, value: ast.expr | None = None) -> ast.expr:
        """Parse one expression, as :meth:`_parse` does statements."""
        statement: ast.Expr = self._parse(text, value)[0]
        return statement.value

    def _parse(self, text: str, value: ast.expr | None = None) -> list[Any]:
        """Parse ``text`` into statements at the current place, with a copy of ``value`` in place of each ``_``."""
        tree = ast.parse(text)
        nodes = list(ast.walk(tree))
        line, column = self._place
        for node in nodes:
            if hasattr(node, "lineno"):
                vars(node).update(lineno=line, end_lineno=line, col_offset=column, end_col_offset=column)
            for field, child in ast.iter_fields(node):
                if value and isinstance(child, ast.Name) and child.id == "_":
                    setattr(node, field, copy.deepcopy(value))
        return tree.body
