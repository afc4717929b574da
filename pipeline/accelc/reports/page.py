"""A report as one HTML page, which holds no script and fetches nothing."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from accelc.reports import charts
from accelc.reports.figures import LEGEND, one_line
from accelc.reports.report import Report


def page(report: Report) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["one_line"] = one_line
    return environment.get_template("report.html").render(
        report=report,
        sections=[(section, charts.speedup_bars(section)) for section in report.sections],
        curves=list(charts.batch_curves(report)),
        rooflines=list(charts.rooflines(report)),
        legend=LEGEND,
    )
