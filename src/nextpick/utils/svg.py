"""Matplotlib figures as inline SVG."""

import io

from matplotlib import rc_context
from matplotlib.figure import Figure


def render_svg(figure: Figure, id_salt: str) -> str:
    """Return an `<svg>` element whose labels are text. `id_salt` must differ between the figures of one page."""
    buffer = io.StringIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": id_salt}):
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return buffer.getvalue()[buffer.getvalue().index("<svg") :]
