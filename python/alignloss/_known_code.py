"""Tells whether a toolkit's code is code that we have read and tested against.

A version number cannot: most releases leave a loss as it was, and a user's own clone may change
its scaling under the old number. So where we compute in a toolkit's place, we keep a digest of the
code that we stand in for. To accept a new one, read the change, run the toolkit's tests on it, and
add the digest that the warning gives.
"""

from __future__ import annotations

import ast
import hashlib
import tokenize
from collections.abc import Collection, Iterator
from pathlib import Path


class UnknownCode(Exception):
    """Its message completes "... differs from the versions that we know:"."""


def expect(file: str | Path, names: Collection[str], known: Collection[str]) -> None:
    """Raises unless the functions and classes of those names in `file` have a known digest.

    The file is not imported, as it may need the very package that we make needless.
    """
    if (found := digest(file, names)) not in known:
        raise UnknownCode(f"the code of {', '.join(names)} in {file} is new to us ({found})")


def digest(file: str | Path, names: Collection[str] = ()) -> str:
    """The same on every Python, whatever the layout, comments, annotations and error messages.

    With no names, it is of the whole file.
    """
    try:
        with tokenize.open(file) as source:
            tree = ast.parse(source.read())
    except (OSError, SyntaxError) as error:
        raise UnknownCode(f"its source cannot be read ({error})") from None
    definitions = (x for x in ast.walk(tree) if isinstance(x, (ast.FunctionDef, ast.ClassDef)))
    words = _words([x for x in definitions if x.name in names] if names else tree.body)
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:8]


def _words(node: object) -> Iterator[str]:
    if isinstance(node, list):
        for item in node:
            yield from _words(item)
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return  # A docstring.
    elif isinstance(node, (ast.Raise, ast.JoinedStr)):
        yield type(node).__name__
    elif isinstance(node, ast.AST):
        yield f"{type(node).__name__}("
        for field, value in ast.iter_fields(node):
            if field not in ("annotation", "returns"):
                yield from _words(value)
        yield ")"
    elif node is not None:
        yield repr(node)
