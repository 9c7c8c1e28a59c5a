import csv
import io
import json

import pandas as pd
import pytest
from matplotlib import image

from tokattn.errors import UserError
from tokattn.report import figures, files, tables
from tokattn.report.content import Chart, Report, Table
from tokattn.report.outputs import Outputs
from tokattn.runner import record
from tokattn.units import human

NASTY = "=1+1 <script>|$a_b$ \\input{x} [red]\x1b[2J"


@pytest.mark.parametrize(
    ("column", "value", "text"),
    [
        ("kv_bytes", 20_480_000_000, "20.5 GB"),
        ("kv_bytes", 999_999, "1 MB"),
        ("prefill_s", 0.00025, "250 µs"),
        ("prefill_s", 1234.5, "1,234 s"),
        ("ceiling_bytes_per_s", 5e10, "50 GB/s"),
        ("recall_share", 0.996, "99.6%"),
        ("params", 8_030_261_248, "8.03 B"),
        *[
            ("cost_usd", usd, text)
            for usd, text in {0.1: "$0.10", 0.00406: "$0.00406", 0.9996: "$1.00"}.items()
        ],
        ("cost_usd", 1234.567, "$1,234.57"),
        ("context", 8192, "8,192"),
        ("prefill_s", float("nan"), ""),
    ],
)
def test_units(column, value, text):
    assert human(column, value) == text


def test_text_stays_text_in_every_format(tmp_path):
    table = Table(
        "t", NASTY, pd.DataFrame({"name": [NASTY], "n": [-3], "gone": [None]}), {"name": "name", "n": "n"}
    )
    figure, (ax,) = figures.panels(1)
    ax.plot([1])
    figures.legend(figure, [r"$\nosuchcommand$"])
    description = {"experiment": NASTY, "about": NASTY, "environment": {}}
    files.write(Outputs(tmp_path), Report([NASTY], [table], [Chart("c", NASTY, figure)]), description)
    tables.write_csv(table.frame, tmp_path / "t.csv")
    assert "<script>" not in (tmp_path / "report.html").read_text()
    assert list(csv.reader((tmp_path / "t.csv").open()))[1] == ["'" + NASTY, "-3", ""]
    assert r"\<script\>\|\$a_b\$" in (tmp_path / "t.md").read_text()
    assert r"\textbackslash{}input\{x\}" in (tmp_path / "t.tex").read_text()
    assert "\x1b" not in tables.plain(NASTY).plain


def test_a_long_csv_has_each_row_once(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "CSV_ROWS", 2)
    tables.write_csv(pd.DataFrame({"n": range(5), "word": "¿"}), tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text("utf-8") == "n,word\n" + "".join(f"{n},¿\n" for n in range(5))


def stored(folder, *rows):
    with record.claim(folder) as writer:
        writer.describe({})
        with writer.appending():
            for row in rows:
                writer.append(row)
    return folder / record.RESULTS


def test_a_torn_last_line_is_dropped_and_nothing_else(tmp_path):
    path = stored(tmp_path, {"n": 1})
    path.write_bytes(path.read_bytes() + b'{"format_version": 1, "n')
    assert record.read_rows(tmp_path) == [{"n": 1}]
    stored(tmp_path, {"n": 2})
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip())
    stored(tmp_path, {"n": 3})
    assert record.read_rows(tmp_path) == [{"n": 1}, {"n": 2}, {"n": 3}]


@pytest.mark.parametrize(
    ("line", "message"), [("oops", "line 1 of"), (json.dumps({"format_version": 2}), "upgrade")]
)
def test_a_damaged_or_newer_record_is_refused(tmp_path, line, message):
    path = stored(tmp_path, {"n": 1})
    path.write_text(f"{line}\n{path.read_text()}")
    with pytest.raises(UserError, match=message):
        record.read_rows(tmp_path)


def test_a_folder_has_one_writer_and_keeps_other_peoples_files(tmp_path):
    with record.claim(tmp_path), pytest.raises(UserError, match="another run is writing"):
        stored(tmp_path)
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match="did not write"):
        stored(tmp_path)


def test_a_formula_shows_at_a_single_point():
    figure, (ax,) = figures.panels(1)
    part = pd.DataFrame({"context": [64], "kv_bytes": [10]})
    figures.scaling(ax, [("", part)], "context", "", predicted="kv_bytes")
    pixels = image.imread(io.BytesIO(files.png(Chart("c", "", figure))))
    assert (pixels[..., 2] - pixels[..., 0] > 0.1).any()  # something is blue
