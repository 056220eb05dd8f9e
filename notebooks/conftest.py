"""Make `pytest --nbval` run each notebook's solutions after its last cell."""

from typing import Any

import nbformat


def pytest_collection_modifyitems(items: list[Any]) -> None:
    """Append each notebook's solutions as one more cell, whose output is not compared."""
    last_cell_by_notebook = {item.parent: item for item in items if hasattr(item, "cell_num")}
    for notebook, last_cell in last_cell_by_notebook.items():
        solutions_path = last_cell.path.parent / "solutions" / f"{last_cell.path.stem}.py"
        if not solutions_path.exists():
            continue
        solutions_cell = type(last_cell).from_parent(
            notebook,
            name="Solutions",
            cell_num=last_cell.cell_num + 1,
            cell=nbformat.v4.new_code_cell(solutions_path.read_text(encoding="utf-8")),
            options=last_cell.options | {"check": False},
        )
        items.insert(items.index(last_cell) + 1, solutions_cell)
