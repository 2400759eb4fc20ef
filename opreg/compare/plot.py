"""A picture of each finding's error by position and lane."""

import io
from collections.abc import Sequence
from pathlib import Path

from opreg.compare.rope import Finding
from opreg.core.errors import InvalidInputError


def draw(findings: Sequence[Finding], first_position: int, path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise InvalidInputError('--plot needs matplotlib: run `pip install "opreg[plot]"`') from None
    figure = Figure(figsize=(9, 3 * len(findings)), layout="constrained")
    for axes, finding in zip(figure.subplots(len(findings), squeeze=False)[:, 0], findings, strict=True):
        positions, lanes = finding.errors.shape
        extent = first_position - 0.5, first_position + positions - 0.5, -0.5, lanes - 0.5
        image = axes.imshow(finding.errors.T.numpy(), aspect="auto", origin="lower", extent=extent)
        axes.set(title=finding.subject, xlabel="position", ylabel="lane")
        figure.colorbar(image, label="largest error")
    try:
        figure.savefig(picture := io.BytesIO(), format=path.suffix[1:].lower() or "png")
        path.write_bytes(picture.getvalue())
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from None
