"""The hook by which a notebook shows a net, a run or a sweep: a class says `_repr_html_ = repr_html`.

Tables and figures are made in folders that nets and runs may not import, so the package's __init__ supplies `render`.
"""

from collections.abc import Callable

render: Callable[[object], str | None] | None = None


def repr_html(self: object) -> str | None:
    return render(self) if render else None
