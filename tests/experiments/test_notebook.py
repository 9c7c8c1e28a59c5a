import nbformat
import pytest
from nbclient import NotebookClient
from support import MICRO_MODEL, ROOT

from tokattn.devices import local


@pytest.mark.slow
def test_the_notebook_runs_in_a_process_that_holds_the_device(tmp_path):
    notebook = nbformat.read(ROOT / "experiments/tokattn_colab.ipynb", as_version=4)
    small = [*MICRO_MODEL, "model.layers=1", "context=16", "batch=1"]
    notebook.cells[1].source += f"""
import jax
from tokattn.devices import local
ACCELERATOR, SETTINGS = jax.default_backend(), {small}
local.holds_accelerator = lambda: True
"""
    NotebookClient(notebook, timeout=200, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    pages = [output.data["text/html"] for output in outputs if output.output_type == "execute_result"]
    assert len(pages) == 4
    assert all("<img" in page and ">error<" not in page for page in pages)
    assert "Measured in the calling process" in pages[1]
    assert "dilated: Against full attention" in pages[3]


def test_only_a_claimed_accelerator_keeps_a_sweep_in_process(monkeypatch):
    import jax

    jax.devices()
    for backend in ("cpu", "tpu"):
        monkeypatch.setattr(jax, "default_backend", lambda backend=backend: backend)
        assert local.holds_accelerator() == (backend == "tpu")
