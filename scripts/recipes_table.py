"""Rewrite the table in docs/recipes.md: `python -m scripts.recipes_table`.

The rows come from the recipes' test, which builds each recipe's model on the stand-in GPU. That takes a minute or two.
"""

import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "recipes.md"
ROWS_PROPERTY = "recipe_rows"
_TEST = f"{ROOT}/tests/cuda_platform/test_recipes.py::test_the_table_in_the_docs_is_current"


def with_rows(page: str, rows: str) -> str:
    """`page` with the rows of its recipe table replaced. Only those rows start with a number."""
    new_page, num_tables = re.subn(r"(?m)(^\| \d.*\n)+", lambda _: rows, page)
    if num_tables != 1:
        raise ValueError(f"the page must have one table with numbered rows, but has {num_tables}")
    return new_page


class _RowCollector:
    """A pytest plugin that keeps the rows that the test records, whether or not the page already has them."""

    rows: str | None = None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for name, value in report.user_properties:
            if name == ROWS_PROPERTY:
                self.rows = str(value)


def main() -> None:
    collector = _RowCollector()
    pytest.main(["-q", "--tb=short", "--slow", _TEST], plugins=[collector])
    if collector.rows is None:
        sys.exit(f"The recipes did not all build, so {PAGE} is unchanged.")
    PAGE.write_text(with_rows(PAGE.read_text(), collector.rows))
    print(f"{PAGE} is now current.")


if __name__ == "__main__":
    main()
