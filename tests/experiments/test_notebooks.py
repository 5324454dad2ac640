import base64
import importlib.util
import os
import re
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

import loopjax
from loopjax.report.results import RunStatus

pytestmark = pytest.mark.slow

NOTEBOOKS = sorted((Path(__file__).parents[2] / "experiments" / "notebooks").glob("*.ipynb"))
KERNEL_ENVIRONMENT = {
    "LOOPJAX_NOTEBOOK_SIZE": "smoke",
    "LOOPJAX_NOTEBOOK_MODEL": str(Path(__file__).parents[1] / "pretrained/folders/llama3"),
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "8",
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
    "MPLBACKEND": "module://matplotlib_inline.backend_inline",
    "PIP_NO_INDEX": "1",
}
ODD = "<b>$x$</b>"


@pytest.fixture(scope="module")
def execute(tmp_path_factory):
    """Runs cells in one kernel, which imports JAX once, but keeps no names between calls."""
    folder = tmp_path_factory.mktemp("notebooks")
    # With no folders to search, the only kernel is this interpreter's.
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(new_notebook(), km=manager, timeout=600)
    environment = os.environ | KERNEL_ENVIRONMENT | {"IPYTHONDIR": str(folder / "ipython")}

    def execute(sources):
        client.nb = new_notebook(cells=[new_code_cell(s) for s in ["%reset -f", *sources]])
        return [client.execute_cell(cell, n).outputs for n, cell in enumerate(client.nb.cells)][1:]

    with client.setup_kernel(cwd=folder, env=environment, cleanup_kc=True):
        yield execute


def figures(outputs):
    images = (output.get("data", {}).get("image/png") for output in outputs)
    return [base64.b64decode(image) for image in images if image]


def printed(outputs, stream):
    return "".join(output.text for output in outputs if output.get("name") == stream)


def test_drawing_a_report_leaves_inline_figures_and_their_style_alone(execute):
    drawn = execute(
        [
            "import pathlib, matplotlib, loopjax\n"
            "from loopjax.report.results import RunStatus\n"
            "size = matplotlib.rcParams['font.size']\n"
            "rows = [dict(condition='a', seed=0, metric='m', value=n, loop=n) for n in (1, 2)]\n"
            "results = loopjax.Results(rows, [RunStatus('a', 0, 'finished')], None)\n"
            "page = loopjax.Page('Title', results, pathlib.Path())\n"
            "page.curves('m', {'m': results}, 'loop')\n"
            "page.reported()",
            "import matplotlib.pyplot as plt\nplt.plot([1, 2]);",
            "print(matplotlib.rcParams['font.size'] == size)",
        ]
    )
    assert 'src="data:image/png' in drawn[0][-1].data["text/html"] and not figures(drawn[0])
    assert len(figures(drawn[1])) == 1
    assert printed(drawn[2], "stdout") == "True\n"


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.longest
def test_every_cell_runs_twice_and_draws_the_same_figures_inline(execute, path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells)

    outputs = execute([cell.source for cell in cells for _ in range(2)])
    assert outputs[0] == [], "loopjax is installed, so pip has nothing to do"
    for cell, first, second in zip(cells, outputs[::2], outputs[1::2], strict=True):
        assert len(figures(first)) == cell.source.count("plt.show()")
        assert figures(second) == figures(first)
        assert printed(second, "stdout") == printed(first, "stdout")
        assert ("Resuming" in printed(second, "stderr")) == ("loopjax.train(" in cell.source)
    images = [image for own in outputs[::2] for image in figures(own)]
    assert len(images) >= 2 and all(image.startswith(b"\x89PNG") for image in images)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.parametrize(
    ("plugin", "gpu", "extra"),
    [
        ("jax_cuda13_plugin", True, "[cuda13]"),
        ("jax_cuda12_plugin", True, "[cuda]"),
        ("libtpu", False, "[tpu]"),
        ("", True, "[cuda]"),
        ("", False, ""),
    ],
)
def test_the_first_cell_adds_no_second_plugin(path, plugin, gpu, extra, tmp_path, monkeypatch):
    source = next(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loopjax.zip").touch()
    with monkeypatch.context() as colab:
        colab.setattr(importlib.util, "find_spec", lambda name: name == plugin)
        colab.setattr("shutil.which", lambda name: gpu)
        exec(source.replace("%pip install --quiet ", "asked = f"), names := {})
    assert names["asked"] == f"{tmp_path / 'loopjax.zip'}{extra}"


def test_results_show_as_their_report_and_a_selection_as_its_first_rows(tmp_path):
    rows = [{"condition": ODD, "seed": 0, "metric": "m", "value": n / 3, ODD: n} for n in range(99)]
    results = loopjax.Results(rows, [RunStatus(ODD, 0, "finished")], None)
    page = loopjax.Page(ODD, results, tmp_path)
    page.finding(f"It holds for {ODD}.")
    reported = page.reported()
    assert reported == results

    report, selection = reported._repr_html_(), reported.where(metric="m")._repr_html_()
    assert "It holds" in report and "It holds" not in selection
    assert selection.count("<tr>") == 21 and "20 of 99 rows" in selection
    assert "<td>0.333333</td>" in selection
    for html in (report, selection):
        assert "&lt;b&gt;$x$&lt;/b&gt;" in html and "<b>" not in html
        rules = re.findall(
            r"([^{}]+)\{", re.sub(r"/\*.*?\*/|@media.*|<style>", "", html.partition("</style>")[0])
        )
        selectors = [selector.strip() for rule in rules for selector in rule.split(",")]
        assert selectors and all(selector.startswith(".loopjax") for selector in selectors)
