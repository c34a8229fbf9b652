"""Prints the signature of all that the Python package exports.

It reads the source, so that it needs no wheel, and no version of torch shows in an annotation.
"""

import ast
from collections.abc import Iterator
from pathlib import Path

PYTHON = Path(__file__).parents[2] / "python"
Definition = ast.FunctionDef | ast.ClassDef | ast.AnnAssign


def is_public(name: str) -> bool:
    return not name.startswith("_") or name.endswith("__")


def find(file: Path, name: str) -> tuple[Path, Definition] | None:
    """Follows the package's own imports to where `name` is defined."""
    body = ast.parse(file.read_text()).body
    # Names that are imported on demand stand under `if TYPE_CHECKING`.
    for node in [*body, *(it for one in body if isinstance(one, ast.If) for it in one.body)]:
        match node:
            case ast.FunctionDef() | ast.ClassDef() if node.name == name:
                return file, node
            case ast.AnnAssign(target=ast.Name(id=target)) if target == name:
                return file, node
            case ast.ImportFrom(module=str(module), level=1 | 2 as level, names=names):
                for alias in names:
                    if (alias.asname or alias.name) == name:
                        return find(next(file.parents[level - 1].glob(f"{module}.py*")), alias.name)
    return None


def signature(function: ast.FunctionDef) -> str:
    decorators = "".join(f"@{ast.unparse(decorator)} " for decorator in function.decorator_list)
    result = ast.unparse(function.returns) if function.returns else "?"
    return f"({ast.unparse(function.args)}) -> {result} {decorators}".strip()


def members(file: Path, node: ast.ClassDef) -> tuple[list[str], dict[str, str]]:
    """The bases from outside the package, and the methods, with those of the bases inside it."""
    bases: list[str] = []
    methods: dict[str, str] = {}
    for base in map(ast.unparse, node.bases):
        match find(file, base):
            case (source, ast.ClassDef() as parent):
                outer, inherited = members(source, parent)
                bases = bases + outer
                methods = inherited | methods
            case _:
                bases.append(base)
    own = [member for member in node.body if isinstance(member, ast.FunctionDef)]
    return bases, methods | {one.name: signature(one) for one in own if is_public(one.name)}


def describe(path: str, file: Path, node: Definition) -> Iterator[str]:
    match node:
        case ast.FunctionDef():
            yield path + signature(node)
        case ast.AnnAssign():
            yield f"{path}: {ast.unparse(node.annotation)}"
        case ast.ClassDef():
            bases, methods = members(file, node)
            yield f"class {path}({', '.join(bases)})"
            yield from (f"{path}.{name}{text}" for name, text in sorted(methods.items()))


def exported(file: Path) -> list[str]:
    for node in ast.parse(file.read_text()).body:
        match node:
            case ast.Assign(targets=[ast.Name(id="__all__")]):
                return sorted(ast.literal_eval(node.value))
    raise SystemExit(f"{file} has a public name and no __all__; add one, or start its name with _")


for file in sorted(PYTHON.glob("rowferry/**/*.py")):
    parts = file.relative_to(PYTHON).with_suffix("").parts
    parts = parts[:-1] if parts[-1] == "__init__" else parts
    if not any(part.startswith("_") for part in parts):
        for name in exported(file):
            found = find(file, name)
            assert found, f"{file} exports {name}, which is no function, class or annotated name"
            print(*describe(".".join([*parts, name]), *found), sep="\n")
