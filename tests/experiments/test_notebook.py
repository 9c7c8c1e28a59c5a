import json
import subprocess
import sys
import venv
import zipfile
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbformat.v4 import new_code_cell, new_notebook
from support import MICRO_MODEL, ROOT

from tokattn.devices import local

SETTINGS_CELL, INSTALL_CELL, FIRST_TIMED_CELL = 1, 3, 8
SMALL = [*MICRO_MODEL, "model.layers=1", "sweep.context=[16]", "sweep.batch=[1]"]
BRIEF = ["timing.repeats=1", "timing.seconds=0", "timing.rounds=1"]  # which memory_table would refuse

# From pip-freeze.gpu.txt in googlecolab/backend-info: commit 003ff57, of October 2026.
IMPORTED_PINS = {
    "numpy": "numpy==2.1.3",
    "pandas": "pandas==2.2.3",
    "matplotlib.pyplot": "matplotlib==3.10.0",
    "PIL.Image": "pillow==11.3.0",
    "psutil": "psutil==5.9.5",
    "google.protobuf": "protobuf==6.33.6",
    "google.auth": "google-auth==2.49.0",
    "requests": "requests==2.32.4",
    "typing_extensions": "typing_extensions==4.16.0",
    "ipykernel": "ipykernel==6.17.1",
    "IPython": "ipython==7.34.0",
}
OTHER_PINS = ["scipy==1.16.3", "rich==13.9.4", "flax==0.11.2"]
# From commit 4647a1d of that file, of February 2026. October's JAX is new enough, and so an easier case.
OLD_JAX_PINS = ["jax==0.7.2", "jax-cuda12-plugin==0.7.2", "optax==0.2.7", "orbax-checkpoint==0.11.33"]


def read_notebook(**settings):
    notebook = nbformat.read(ROOT / "experiments/tokattn_colab.ipynb", as_version=4)
    for name, value in settings.items():
        notebook.cells[SETTINGS_CELL].source += f"\n{name} = {value!r}"
    notebook.cells.insert(FIRST_TIMED_CELL, new_code_cell(f"SETTINGS += {BRIEF}"))
    return notebook


def execute(cells, folder, kernel="python3"):
    """Runs the cells in a new kernel, and returns the pages that they show."""
    notebook = new_notebook(cells=cells)
    resources = {"metadata": {"path": folder}}
    NotebookClient(notebook, kernel_name=kernel, timeout=600, resources=resources).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return [output.data["text/html"] for output in outputs if output.output_type == "execute_result"]


def check_pages(pages):
    assert len(pages) == 4
    assert all("<img" in page and ">error<" not in page for page in pages)
    assert "dilated: Against full attention" in pages[3]


def freeze(python):
    return set(subprocess.check_output([python, "-m", "pip", "list", "--format=freeze"], text=True).split())


@pytest.fixture
def colab_python(tmp_path, monkeypatch):
    """A Python with Colab's packages, which is also the kernel named `colab`."""
    monkeypatch.delenv("PYTHONPATH", raising=False)  # it might lead to the checkout
    venv.create(tmp_path / "venv", with_pip=True)
    python = str(tmp_path / "venv/bin/python")
    pins = [*IMPORTED_PINS.values(), *OTHER_PINS, *OLD_JAX_PINS]
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *pins], check=True)
    kernel = tmp_path / "kernels/colab"
    kernel.mkdir(parents=True)
    command = [python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (kernel / "kernel.json").write_text(json.dumps({"argv": command, "display_name": "Colab"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    return python


@pytest.mark.colab
def test_the_notebook_installs_and_runs_once_through_on_colabs_packages(colab_python, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}"]
    subprocess.run(build, cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    cells = read_notebook(SOURCE=wheel.name, SETTINGS=SMALL).cells
    install = cells[INSTALL_CELL].source
    imports = new_code_cell(f"import {', '.join(IMPORTED_PINS)}")
    before = freeze(colab_python)

    # With the old JAX imported there is no way to install, and nothing must change.
    with pytest.raises(CellExecutionError) as refusal:
        execute([new_code_cell("import jax"), *cells], tmp_path, "colab")
    assert "Restart session" in refusal.value.evalue
    assert freeze(colab_python) == before

    # The install cell runs again before tokattn is imported, and once more after.
    cells.insert(INSTALL_CELL + 1, new_code_cell(install))
    pages = execute([imports, *cells, new_code_cell(install)], tmp_path, "colab")
    after = freeze(colab_python)
    assert set(IMPORTED_PINS.values()) <= after
    assert not [pin for pin in after if pin.startswith("jax-cuda") and pin.endswith("==0.7.2")]
    check_pages(pages)


@pytest.mark.slow
def test_the_notebook_runs_in_a_process_that_holds_the_device(tmp_path):
    notebook = read_notebook(SETTINGS=SMALL)
    notebook.cells[INSTALL_CELL].source += """
import jax
from tokattn.devices import local
PLATFORM = jax.default_backend()
local.holds_accelerator = lambda: True
"""
    pages = execute(notebook.cells, tmp_path)
    check_pages(pages)
    assert "Measured in the calling process" in pages[1]


def test_only_a_claimed_accelerator_keeps_a_sweep_in_process(monkeypatch):
    import jax

    jax.devices()
    for backend in ("cpu", "tpu"):
        monkeypatch.setattr(jax, "default_backend", lambda backend=backend: backend)
        assert local.holds_accelerator() == (backend == "tpu")


@pytest.fixture
def cell():
    """What the install cell defines, without the lines at its end that install."""
    definitions, _ = read_notebook().cells[INSTALL_CELL].source.rsplit("\n\n\n", 1)
    names = {}
    exec(definitions, names)
    return names


CUDA12 = ["jax-cuda12-plugin", "jax-cuda12-pjrt"]
CUDA13 = ["jax-cuda13-plugin", "jax-cuda13-pjrt"]


@pytest.mark.parametrize(
    ("nvidia_smi", "image", "platform", "jax", "removed"),
    [
        ("echo 580.82.07", CUDA13, "gpu", "jax[cuda13]", []),
        ("echo 580.82.07", CUDA12, "gpu", "jax[cuda12]", []),
        ("echo 550.54.15", CUDA13, "gpu", "jax[cuda12]", CUDA13),
        ("echo 580.82.07; echo 580.82.07", ["libtpu"], "gpu", "jax[cuda13]", ["libtpu"]),
        ("echo No devices were found; exit 6", CUDA12, "cpu", "jax[cpu]", CUDA12),
        (None, ["libtpu"], "tpu", "jax[tpu]", []),
        (None, ["tokattn"], "cpu", "jax[cpu]", ["tokattn"]),
    ],
)
def test_the_runtime_gets_its_own_plugin_and_keeps_no_other(
    cell, tmp_path, monkeypatch, nvidia_smi, image, platform, jax, removed
):
    monkeypatch.setenv("PATH", str(tmp_path))
    if nvidia_smi:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    calls = []
    cell["pip"] = lambda *arguments, advice: calls.append(arguments)
    cell["wheel_of"] = lambda source, folder: source
    cell["is_installed"] = image.__contains__
    cell["imported_pins"] = list

    found, extra = cell["find_runtime"]()
    cell["install"]("tokattn.whl", extra)
    assert found == platform
    assert [call[-1] for call in calls if call[0] == "install"] == [jax]
    assert [name for call in calls if call[0] == "uninstall" for name in call[2:]] == removed


def test_of_packages_that_share_a_name_only_the_imported_one_is_pinned(cell, tmp_path, monkeypatch):
    (tmp_path / "shared").mkdir()
    for name in ("used", "unused"):
        (tmp_path / f"shared/{name}.py").touch()
        info = tmp_path / f"{name}-1.5.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.5\n")
        (info / "RECORD").write_text(f"shared/{name}.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "shared.used", SimpleNamespace(__file__=f"{tmp_path}/shared/used.py"))
    pins = cell["imported_pins"]()
    assert {"used==1.5", f"pytest=={pytest.__version__}"} <= set(pins)
    assert "unused==1.5" not in pins


@pytest.mark.parametrize("source", ["", "tokattn", "missing.whl", "not_a.zip", "other-1-py3-none-any.whl"])
def test_a_wrong_source_gets_one_message(cell, tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    Path("not_a.zip").write_text("text")
    with zipfile.ZipFile("other-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("other-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: other\nVersion: 1\n")
        wheel.writestr("other-1.dist-info/WHEEL", "Wheel-Version: 1.0\n")
    with pytest.raises(RuntimeError, match="Set SOURCE to"):
        cell["wheel_of"](source, tmp_path / "wheels")


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ("https://example.org/tokattn", "git+https://example.org/tokattn"),
        ("git+https://example.org/tokattn@main", "git+https://example.org/tokattn@main"),
        ("https://example.org/main.zip", "https://example.org/main.zip"),
        ("tokattn", ROOT / "tokattn"),
    ],
)
def test_a_source_reaches_pip_as_a_url_or_a_whole_path(cell, monkeypatch, source, wanted):
    monkeypatch.chdir(ROOT)
    assert cell["requirement"](source) == wanted


def test_a_run_that_misses_the_accelerator_stops_the_notebook(monkeypatch):
    on_cpu = SimpleNamespace(description={"environment": {"platform": "cpu"}}, folder="outputs")
    monkeypatch.setattr("tokattn.runner.launch.run_experiment", lambda name, settings: on_cpu)
    names = {"PLATFORM": "gpu", "SETTINGS": [], "UPLOAD_TO_WANDB": False}
    exec(read_notebook().cells[INSTALL_CELL + 1].source, names)
    with pytest.raises(RuntimeError, match="ran on the CPU, not the GPU"):
        names["run"]("memory_table")
