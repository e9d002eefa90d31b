"""Finds what a module's source asks of the GPU libraries, and checks it against the installed ones."""

import ast
import inspect
import re
from importlib import import_module

LIBRARIES = ("cupy", "cupyx", "torch", "onnxruntime")
_BY_CONVENTION = {"xp": "cupy", "cupy": "cupy", "nccl": "cupy.cuda.nccl"}
"""What a variable, an attribute or a function of this name holds or returns, anywhere in the package."""
_RETURNS = {
    "get_current_stream": ("cupy.cuda", "Stream"),
    "record": ("cupy.cuda", "Event"),
    "get_default_memory_pool": ("cupy.cuda", "MemoryPool"),
    **dict.fromkeys(("empty", "zeros", "asarray", "ascontiguousarray"), ("cupy", "ndarray")),
}


class Uses(ast.NodeVisitor):
    """`names` are the uses that were checked, and `problems` the ones that would fail on a GPU."""

    def __init__(self, source):
        self.names, self.problems, self._known = set(), set(), {}
        tree = ast.parse(source)
        for _ in range(2):  # a method may use what a later one assigns
            self.visit(tree)

    def visit_Import(self, node):
        for alias in node.names:
            if (top := alias.name.partition(".")[0]) in LIBRARIES:
                module = import_module(alias.name)
                self._known[alias.asname or top] = module if alias.asname else import_module(top)

    def visit_ImportFrom(self, node):
        if (node.module or "").partition(".")[0] in LIBRARIES:
            for alias in node.names:
                owner = __import__(node.module, fromlist=[alias.name])
                self._known[alias.asname or alias.name] = self._member(owner, alias.name, node)

    def visit_FunctionDef(self, node):
        outer = dict(self._known)
        self.generic_visit(node)
        # Attributes outlive the function, and so does a module, which may be handed on under its name.
        self._known = outer | {k: v for k, v in self._known.items() if "." in k or inspect.ismodule(v)}

    def visit_Assign(self, node):
        self._bind(node.targets[0], node.value)
        self.generic_visit(node)

    def visit_withitem(self, node):
        self._bind(node.optional_vars, node.context_expr)
        self.generic_visit(node)

    def visit_Attribute(self, node):
        self._value(node)
        self.generic_visit(node)

    def visit_Call(self, node):
        function = self._value(node.func)
        if callable(function) and (problem := _misfit(function, node)):
            self.problems.add(f"line {node.lineno}: {ast.unparse(node.func)}: {problem}")
        self.generic_visit(node)

    def _bind(self, target, value):
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for pair in zip(target.elts, value.elts, strict=False):
                self._bind(*pair)
        elif target and (found := self._value(value)) is not None and _is_cuda_s(found):
            self._known[ast.unparse(target)] = found

    def _value(self, node):
        """The library's object that an expression stands for, a class for its instances; else None."""
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "io_binding":
            return import_module("onnxruntime").IOBinding
        if isinstance(node, ast.Call):
            return _result(self._value(node.func))
        if not isinstance(node, ast.Name | ast.Attribute):
            return None
        name = node.id if isinstance(node, ast.Name) else node.attr
        if module := _BY_CONVENTION.get(name.lstrip("_")):
            return import_module(module)
        if (text := ast.unparse(node)) in self._known:
            return self._known[text]
        owner = self._value(node.value) if isinstance(node, ast.Attribute) else None
        return self._member(owner, name, node) if inspect.ismodule(owner) or inspect.isclass(owner) else None

    def _member(self, owner, name, node):
        self.names.add(f"{owner.__name__}.{name}")
        if hasattr(owner, name):
            return getattr(owner, name)
        if not (
            inspect.isclass(owner) and re.search(rf"\.{name} \(", owner.__doc__ or "")
        ):  # set in __init__
            self.problems.add(f"line {node.lineno}: {owner.__name__} has no {name}")
        return None


def _is_cuda_s(value):
    """Variables that hold an array or something of PyTorch are not followed: their names get reused."""
    home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None) or ""
    return home.startswith(("cupy", "onnxruntime")) and getattr(value, "__name__", "") != "ndarray"


def _result(function):
    if inspect.ismodule(function) or (inspect.isclass(function) and _is_cuda_s(function)):
        return function
    home = getattr(function, "__module__", None) or ""
    if home.startswith("cupy") and (returned := _RETURNS.get(function.__name__)):
        return getattr(import_module(returned[0]), returned[1])
    return None


def parameters(function):
    """The parameters' names; None where the library doesn't say, or takes any."""
    try:
        names = [str(parameter) for parameter in inspect.signature(function).parameters.values()]
    except (TypeError, ValueError):
        # Cython puts the signature on the docstring's first line.
        line = re.match(r"[\w.]+\((.*)\)( ->.*)?$", (function.__doc__ or "").partition("\n")[0])
        if not line or "cupy" not in repr(function) + str(getattr(function, "__module__", "")):
            return None
        names = [part for part in line[1].split(", ") if part not in ("", "/", "*", r"\*")]
    if any(name.startswith("*") for name in names):
        return None
    names = [re.split("[=:]", name)[0].split()[-1] for name in names]
    return [name for name in names if name != "self"]


def _misfit(function, call):
    if (names := parameters(function)) is None:
        return None
    if unknown := [keyword.arg for keyword in call.keywords if keyword.arg and keyword.arg not in names]:
        return f"no parameter {unknown[0]}"
    return f"takes only {names}" if len(call.args) > len(names) else None
