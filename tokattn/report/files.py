"""Writes everything in a run's folder that can be drawn again from the record."""

import base64
import io
import json
from typing import Any

from tokattn.report import tables
from tokattn.report.content import Chart, Report
from tokattn.report.outputs import Outputs

PAGE_ROWS = 500


def png(chart: Chart) -> bytes:
    buffer = io.BytesIO()
    chart.figure.savefig(buffer, format="png", dpi=150)
    return buffer.getvalue()


def subtitle(description: dict[str, Any]) -> str:
    environment = description["environment"]
    device = (
        [environment["device"], f"JAX {environment['versions']['jax']}"] if "device" in environment else []
    )
    return " · ".join([description["about"], *device])


def page(
    report: Report, description: dict[str, Any], images: dict[str, bytes], whole_page: bool = True
) -> str:
    import jinja2

    template = jinja2.Environment(loader=jinja2.PackageLoader("tokattn", "report"), autoescape=True)
    return template.get_template("page.html.jinja").render(
        name=description["experiment"],
        subtitle=subtitle(description),
        report=report,
        images={name: base64.b64encode(image).decode() for name, image in images.items()},
        description=json.dumps(description, indent=2, ensure_ascii=False),
        max_rows=PAGE_ROWS,
        whole_page=whole_page,
    )


def write(outputs: Outputs, report: Report, description: dict[str, Any]) -> None:
    import matplotlib

    images = {chart.name: png(chart) for chart in report.charts}
    for chart in report.charts:
        outputs.write(f"{chart.name}.png", images[chart.name])
        # Journals refuse the default Type 3 fonts.
        with matplotlib.rc_context({"pdf.fonttype": 42}), outputs.writing(f"{chart.name}.pdf") as path:
            chart.figure.savefig(path, format="pdf")
    for table in report.tables:
        outputs.write(f"{table.name}.md", tables.markdown(table).encode())
        outputs.write(f"{table.name}.tex", tables.latex(table).encode())
    for name, text in report.files.items():
        outputs.write(name, text.encode())
    if report.fits is not None:
        with outputs.writing("fits.csv") as path:
            tables.write_csv(report.fits, path)
    outputs.write("report.html", page(report, description, images).encode())
