"""A function's bytecode without file names, line numbers, docstrings or the names of its variables."""

import bisect
import dis
import importlib
import inspect
import os
import re
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

# The compiler emits these depending on line breaks, and on whether it compiles a module or one notebook statement.
LAYOUT_OPERATIONS = {"NOP", "PUSH_NULL", "EXTENDED_ARG"}
WRITE_MODES = {"w", "wb", "wt", "a", "ab", "at"}
SIGNATURE_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


def describe_function(function: FunctionType) -> list[Any]:
    """Return the instructions, closure and defaults of `function`, with each global name replaced by its value."""
    closure_values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable is not assigned yet
            closure_values.append(_attach_file_content(cell.cell_contents))
    instructions = _describe_code(function.__code__, function.__globals__)
    return [instructions, closure_values, function.__defaults__, function.__kwdefaults__]


def _describe_code(code: CodeType, namespace: dict[str, Any]) -> list[Any]:
    bytecode = dis.Bytecode(code)
    variable_names = [*code.co_varnames, *code.co_cellvars, *code.co_freevars]
    steps: list[list[Any]] = []
    offsets: list[int] = []
    for instruction in bytecode:
        if instruction.opname in LAYOUT_OPERATIONS:
            continue
        if instruction.opname == "LOAD_ATTR" and not instruction.is_jump_target and _loads_module(steps[-1]):
            with suppress(AttributeError):  # `helper.darken` depends on that function, not on all of `helper`
                steps[-1][1] = getattr(steps[-1][1], instruction.argval)
                continue
        for step in _convert_instruction(instruction, steps, variable_names, namespace):
            steps.append(step)
            offsets.append(instruction.offset)

    for index, (operation, argument) in enumerate(steps):
        if operation in ("LOAD_VALUE", "LOAD_CONST") and not _is_write_access(steps[index + 1 : index + 4]):
            steps[index] = [operation, _attach_file_content(argument)]
        elif dis.opmap.get(operation) in dis.hasjrel:  # convert the jump target from a byte offset to a step index
            steps[index] = [operation, bisect.bisect_left(offsets, argument)]
    handlers = [
        [bisect.bisect_left(offsets, offset) for offset in (entry.start, entry.end, entry.target)]
        for entry in bytecode.exception_entries  # type: ignore[attr-defined]
    ]
    parameter_names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return [parameter_names, code.co_flags & SIGNATURE_FLAGS, steps, handlers]


def _convert_instruction(
    instruction: dis.Instruction, previous_steps: list[list[Any]], variable_names: list[str], namespace: dict[str, Any]
) -> list[list[Any]]:
    """Return an `[operation, argument]` pair for each operation in `instruction`."""
    operation, argument = instruction.opname, instruction.argval
    if instruction.opcode in (*dis.haslocal, *dis.hasfree):
        # Two accesses on one line are fused into one instruction, such as STORE_FAST_LOAD_FAST.
        operations = re.findall("(?:LOAD|STORE)_FAST", operation) or [operation]
        names = argument if isinstance(argument, tuple) else [argument]
        return [[part, variable_names.index(name)] for part, name in zip(operations, names, strict=True)]
    if operation in ("LOAD_GLOBAL", "LOAD_NAME") and argument in namespace:
        return [["LOAD_VALUE", namespace[argument]]]
    if operation == "IMPORT_NAME":
        (_, level), (_, imported_names) = previous_steps[-2:]
        with suppress(ImportError):
            return [[operation, [argument, importlib.__import__(argument, namespace, None, imported_names, level)]]]
    if isinstance(argument, CodeType):
        return [[operation, _describe_code(argument, namespace)]]
    return [[operation, argument]]


def _loads_module(step: list[Any]) -> bool:
    operation, argument = step
    return operation == "LOAD_VALUE" and inspect.ismodule(argument)


def _is_write_access(next_steps: list[list[Any]]) -> bool:
    """Return whether `next_steps` use the value that precedes them as an output path."""
    match next_steps:
        case [["CALL", 1], ["LOAD_ATTR", _], *_]:  # Path(path).method(...)
            return _is_write_access(next_steps[1:])
        case [["LOAD_ATTR", "write_text" | "write_bytes"], *_]:
            return True
        case [["LOAD_ATTR", "open"], ["LOAD_CONST" | "LOAD_VALUE", str(mode)], *_]:  # path.open(mode)
            return mode in WRITE_MODES
        case [["LOAD_CONST" | "LOAD_VALUE", str(mode)], *_]:  # open(path, mode)
            return mode in WRITE_MODES
    return False


def _attach_file_content(value: Any) -> Any:
    """Add the file's bytes if `value` is the path of one, because code that names a file probably reads it."""
    if isinstance(value, tuple):  # the compiler folds a literal list of paths into one constant
        return tuple(map(_attach_file_content, value)) if type(value) is tuple else value
    if isinstance(value, str | Path) and "." in str(value) and os.path.isfile(value):  # noqa: PTH113
        return [str(value), Path(value).read_bytes()]
    return value
