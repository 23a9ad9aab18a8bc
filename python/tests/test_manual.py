"""The Python in the manual, in docstrings and in the example notebook."""

import doctest
import re

import nbclient
import nbformat
import pytest
from conftest import EXAMPLES, ROOT

import twinfer


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_a_pages_python_runs(page):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {"__name__": "__main__"})  # noqa: S102


def test_the_packages_docstring_is_true():
    assert doctest.testmod(twinfer) == (0, 4)


def test_all_that_is_public_has_a_docstring():
    for name in twinfer.__all__:
        item = getattr(twinfer, name)
        members = vars(item).items() if isinstance(item, type) else []
        for label, each in [(name, item), *members]:
            assert label.startswith("_") or each.__doc__, f"{name}.{label}"


def test_the_notebook_runs_and_shows_progress_tables_and_plots():
    notebook = nbformat.read(EXAMPLES / "predictor.ipynb", as_version=4)
    shown = []

    class Client(nbclient.NotebookClient):
        def process_message(self, message, *arguments):
            shown.append(message["content"].get("data", {}).get("text/html", ""))
            return super().process_message(message, *arguments)

    Client(notebook, timeout=600).execute()
    assert any("<progress" in each and "Timing the kernels" in each for each in shown)
    assert sum("<svg" in each for each in shown) == 3
    assert "goes on with one core" not in nbformat.writes(notebook)
