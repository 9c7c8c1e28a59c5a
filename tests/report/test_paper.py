import shutil
import subprocess

import pandas as pd
import pytest
from matplotlib import image

from tokattn import UserError
from tokattn.report import figures, paper, tables
from tokattn.report.content import Chart, Report, Table

FRAME = pd.DataFrame(
    {"attention": ["a_b", "full"], "context": [512, 4096], "decode_s": [2e-4, 0.5], "exponent": [-1.5, 2]}
)
HEADERS = {"attention": "attention", "context": "context", "decode_s": "decode a token", "exponent": "n"}
TABLE = Table("time", "Time", FRAME, HEADERS)


def test_a_table_is_cut_to_the_rows_and_columns_asked_for(tmp_path):
    columns = {"attention": "variant", "decode_s": "decode a token", "exponent": "n"}
    paper.save_table(Report(tables=[TABLE]), "time", tmp_path / "t.tex", columns, "context < 1000")
    assert (tmp_path / "t.tex").read_text().splitlines()[2:-2] == [
        r"\begin{tabular}{@{}lrr@{}}",
        r"\toprule",
        r" & decode &  \\",
        r"variant & a token & n \\",
        r"\midrule",
        r"a\_b & 200 $\mu$s & $-$1.5 \\",
    ]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("speed", {}, "choose from time"),
        ("time", {"columns": {"prefill_s": "prefill"}}, "unknown column 'prefill_s'"),
        ("time", {"rows": "batch > 1"}, "is not a query"),
        ("time", {"rows": "context > 9999"}, "no row"),
    ],
)
def test_what_a_table_lacks_is_refused(tmp_path, name, options, message):
    with pytest.raises(UserError, match=message):
        paper.save_table(Report(tables=[TABLE]), name, tmp_path / "t.tex", **options)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex, with booktabs")
def test_latex_compiles_and_fits_a_page(tmp_path):
    frame = FRAME.assign(why=["[1] 50% of $x^2 & <y> ~ #3 \\z ␣‹E4›↵⇥ ± × – " * 3, None])
    table = tables.latex(Table("t", "A\ntitle", frame, HEADERS | {"why": "why"}))
    page = (
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}\noindent{table}\end{{document}}"
    )
    (tmp_path / "page.tex").write_text(page, "utf-8")
    result = subprocess.run(
        ["pdflatex", "-draftmode", "-halt-on-error", "page"], cwd=tmp_path, capture_output=True
    )
    assert result.returncode == 0 and b"Overfull" not in result.stdout, result.stdout


def test_a_narrowed_figure_keeps_its_legend_on_the_page_and_leaves_the_original(tmp_path):
    figure, axes = figures.panels(3)
    part = pd.DataFrame({"context": [2**power for power in range(12, 18)], "prefill_s": 1.0})
    for ax in axes:
        figures.scaling(ax, [("", part)], "context", "Prefill", "prefill_s")
    figures.legend(figure, [f"variant number {n}" for n in range(6)])
    paper.save_figure(Report(charts=[Chart("time", "", figure)]), "time", tmp_path / "f.png", width_in=4)
    width = image.imread(tmp_path / "f.png").shape[1]  # grows with whatever runs over an edge
    assert width == pytest.approx(300 * 4 / paper.TYPE_SCALE, rel=0.03)
    assert figure.get_figwidth() > 11 and len(figure.legends) == 1
