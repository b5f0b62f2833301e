"""One self-contained page of expert load, and of the ranks' load before and after a plan."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import numpy as np

from .placement import Array, balancedness

MAX_CELLS = 250_000
# Load over the mean, as a power of two from minus to plus a span: blue, pale, red.
_COLOURS = np.array(
    [[33, 102, 172], [146, 197, 222], [244, 244, 242], [244, 165, 130], [178, 24, 43]]
)
_MARGIN = 38  # left of a chart, for its labels

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2329; background: #fff;
       max-width: 1100px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em; overflow-wrap: anywhere } h2 { font-size: 1.2em; margin: 1.8em 0 .3em }
h3 { font-size: 1em; margin: .8em 0 0 } p { margin: .3em 0 .6em; color: #505a64 }
b { font-size: 1.6em; color: #1d2329 } svg { width: 100%; display: block }
text { font-size: 11px; fill: #505a64 } rect { shape-rendering: crispEdges }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(300px, 1fr)); gap: 0 2em }
.key { display: flex; flex-wrap: wrap; gap: .2em 1em; font-size: 13px }
.key i { display: inline-block; width: 1.6em; height: .9em; margin-right: .3em }
"""


@dataclass(frozen=True)
class Side:
    caption: str
    loads: Array  # [layers, N]


def render(title: str, layers: Sequence[int], load: Array, before: Side, after: Side) -> str:
    """The page for the picks [layers, E] of the layers with these indices."""
    if load.size + 2 * after.loads.size > MAX_CELLS:
        raise ValueError(f"{len(load)} layers of {load.shape[1]} experts are too many to draw")
    top = max(1.0, *(_profile(side.loads)[0] for side in (before, after)))
    sides = "".join(
        f"<section><h3>{name}</h3><p><b>{balancedness(side.loads):.3f}</b> balancedness<br>"
        f"{escape(side.caption)}</p>{_bars(side.loads, top)}"
        f"{_heat_map(side.loads, layers, 'rank', width=530, span=1)}</section>"
        for name, side in (("Before", before), ("After", after))
    )
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Expert load: {escape(title)}</title><style>{_STYLE}</style>
<h1>Expert load: {escape(title)}</h1>
<p>{len(load)} MoE layers of {load.shape[1]} experts, and {load.sum():,.0f} picks.
Point at a cell for its value.</p>
<h2>Load by layer and expert</h2>{_key(3)}{_heat_map(load, layers, "expert", width=1100, span=3)}
<h2>Load by rank</h2>
<p>Each layer waits for its busiest rank. Balancedness is the mean rank's load over the busiest's,
each summed over the layers, and 1 is perfect. The plan is made from the load shown, and picks are
split evenly among copies. For single steps on unseen tokens, run
<code>fastdeploy eplb simulate</code>.</p>
{_key(1)}<div class="pair">{sides}</div>
</html>
"""


def _relative(loads: Array) -> Array:
    """Over each layer's mean; 1 in a layer without load."""
    mean = loads.mean(1, keepdims=True)
    return np.divide(loads, mean, out=np.ones(loads.shape), where=mean > 0)


def _profile(loads: Array) -> Array:
    """[N]: the relative load of a layer's busiest rank, of its next, and so on."""
    return np.sort(_relative(loads))[:, ::-1].mean(0)


def _colours(ratios: Array, span: int) -> list[str]:
    powers, stops = np.log2(np.maximum(ratios, 1e-9)), np.linspace(-span, span, len(_COLOURS))
    channels = [np.interp(powers, stops, channel).astype(int) for channel in _COLOURS.T]
    return [f"#{r:02x}{g:02x}{b:02x}" for r, g, b in zip(*channels, strict=True)]


def _key(span: int) -> str:
    ratios = 2 ** np.linspace(-span, span, 5 if span == 1 else 2 * span + 1)
    swatches = "".join(
        f'<span><i style="background:{colour}"></i>{ratio:.2g}&times;</span>'
        for ratio, colour in zip(ratios, _colours(ratios, span), strict=True)
    )
    return f'<p class="key">Against the layer\'s mean: {swatches}</p>'


def _text(x: float, y: float, words: object, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{words}</text>'


def _rect(x: float, y: float, width: float, height: float, colour: str, tip: str) -> str:
    place = f'x="{x:.2f}" y="{y:.4g}" width="{width:.2f}" height="{height:.4g}"'
    return f'<rect {place} fill="{colour}"><title>{tip}</title></rect>'


def _svg(width: int, height: int, label: str, parts: list[str]) -> str:
    body = "".join(parts)
    return f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{label}">{body}</svg>'


def _heat_map(loads: Array, layers: Sequence[int], noun: str, width: int, span: int) -> str:
    rows, columns = loads.shape
    across, down, top = (width - _MARGIN) / columns, 14 if rows <= 32 else 7, 18
    gap = int(across > 12)
    parts = [_text(_MARGIN - 5, 12, "layer", "end")]
    for row, (layer, ratios) in enumerate(zip(layers, _relative(loads), strict=True)):
        y = top + row * down
        if row * down % 14 == 0:
            parts.append(_text(_MARGIN - 5, y + down / 2 + 4, layer, "end"))
        for column, colour in enumerate(_colours(ratios, span)):
            picks = f"{loads[row, column]:,.0f} picks, {ratios[column]:.2f}&times;"
            tip = f"layer {layer}, {noun} {column}: {picks}"
            parts.append(_rect(_MARGIN + column * across, y, across - gap, down - gap, colour, tip))
    bottom = top + rows * down
    for column in range(0, columns, 1 << max(0, int(np.ceil(np.log2(30 / across))))):
        parts.append(_text(_MARGIN + (column + 0.5) * across, bottom + 14, column))
    parts.append(_text((width + _MARGIN) / 2, bottom + 29, noun))
    return _svg(width, bottom + 34, f"Load by layer and {noun}", parts)


def _bars(loads: Array, top: float) -> str:
    profile, width, base, tallest = _profile(loads), 530, 140, 120
    across, mean = (width - _MARGIN) / len(profile), base - tallest / top
    parts = []
    for place, ratio in enumerate(profile):
        x, height = _MARGIN + (place + 0.1) * across, tallest * ratio / top
        tip = f"{ratio:.2f}&times; the mean"
        parts.append(_rect(x, base - height, 0.8 * across, height, "#7d8fa1", tip))
    parts += [
        f'<path d="M{_MARGIN} {mean:.1f}H{width}" stroke="#1d2329" stroke-dasharray="4 3"/>',
        _text(_MARGIN - 5, mean + 4, "mean", "end"),
        _text(_MARGIN, base - tallest * profile[0] / top - 5, f"{profile[0]:.2f}&times;", "start"),
        _text(
            (width + _MARGIN) / 2, base + 15, "ranks from busiest to lightest, in the mean layer"
        ),
    ]
    return _svg(width, base + 26, "Ranks from busiest to lightest", parts)
