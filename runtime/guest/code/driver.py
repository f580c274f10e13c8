"""Runs cells in one namespace: source on descriptor 3, a CodeResult on descriptor 4."""

from __future__ import annotations

import ast
import base64
import inspect
import io
import json
import linecache
import os
import signal
import sys
import traceback
import types
from typing import TypedDict

MAX_TEXT = 1 << 20
MAX_FIGURES = 10


class Error(TypedDict):
    name: str
    message: str
    traceback: str


class Result(TypedDict, total=False):
    value: str
    error: Error
    figures: list[str]


def text(value: str) -> str:
    return value[:MAX_TEXT].encode("utf-8", "replace").decode()


class Session:
    def __init__(self) -> None:
        # Cells get a __main__ of their own, so that what they define can be pickled.
        self.driver = sys.modules["__main__"]
        self.module = sys.modules["__main__"] = types.ModuleType("__main__")
        self.cells = 0
        self.loop = None

    def evaluate(self, tree: ast.Module | ast.Expression, name: str) -> object:
        mode = "eval" if isinstance(tree, ast.Expression) else "exec"
        code = compile(tree, name, mode, flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        value = eval(code, self.module.__dict__)
        if not code.co_flags & inspect.CO_COROUTINE:
            return value
        import asyncio

        self.loop = self.loop or asyncio.new_event_loop()
        return self.loop.run_until_complete(value)

    def execute(self, source: str) -> str | None:
        self.cells += 1
        name = f"<cell {self.cells}>"
        source = source.lstrip("\ufeff")
        linecache.cache[name] = (len(source), None, source.splitlines(True), name)
        tree = compile(source, name, "exec", flags=ast.PyCF_ONLY_AST, dont_inherit=True)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        self.evaluate(tree, name)
        value = self.evaluate(ast.Expression(last.value), name) if last else None
        return None if value is None else repr(value)

    def run(self, source: str) -> Result:
        result: Result = {}
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            try:
                value = self.execute(source)
                if value is not None:
                    result["value"] = text(value)
            finally:
                result["figures"] = take_figures()
        except BaseException as error:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            if not (isinstance(error, SystemExit) and not error.code):
                result["error"] = describe(error)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return result


def describe(error: BaseException) -> Error:
    frames = error.__traceback__
    while frames and not frames.tb_frame.f_code.co_filename.startswith("<cell"):
        frames = frames.tb_next
    lines = traceback.format_exception(type(error), error, frames)
    return {"name": type(error).__name__, "message": text(str(error)), "traceback": text("".join(lines))}


def take_figures() -> list[str]:
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot is None:
        return []
    figures = []
    try:
        for number in pyplot.get_fignums()[:MAX_FIGURES]:
            png = io.BytesIO()
            pyplot.figure(number).savefig(png, format="png", bbox_inches="tight")
            figures.append(base64.b64encode(png.getvalue()).decode())
    finally:
        pyplot.close("all")
    return figures


def main() -> None:
    import warnings

    # show() has nothing to do here: figures are collected after each cell.
    warnings.filterwarnings("ignore", message=".*(non-interactive|non-GUI).*")
    os.set_inheritable(3, False)
    os.set_inheritable(4, False)
    session = Session()
    with open(3, "rb") as requests, open(4, "w", buffering=1) as replies:
        for line in requests:
            replies.write(json.dumps(session.run(json.loads(line))) + "\n")


main()
