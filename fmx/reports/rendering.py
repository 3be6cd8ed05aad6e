"""Filling in the templates."""

import jinja2

from fmx.profiler.layers import by_block
from fmx.reports.pictures import data_url


def render(template: str, /, **values: object) -> str:
    """Values are escaped in an HTML template."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=jinja2.select_autoescape(),
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"percent": "{:.2%}".format, "data_url": data_url, "by_block": by_block}
    return environment.get_template(template).render(values)
