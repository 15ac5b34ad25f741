"""Pictures drawn by the real code: the gallery of schedules and the operator's folding."""

import numpy as np
from sphinx.application import Sphinx

import oarlock as ol
from docs._ext import charts
from docs._ext.fragments import Page, add_fragment, figure, gallery, insert_directive, say
from docs._ext.messages import translate
from doctests import public, schedules


def schedule_gallery(page: Page) -> str:
    label = translate("Learning rate")
    cards = {
        name: (charts.sketch(schedules.rates(name, schedules.lines(name)[0]), label), "")
        for name in public.schedulers()
    }
    return gallery(
        page, cards, say("The learning rate over {count} epochs.", count=schedules.EPOCHS)
    )


def _grid(values: np.ndarray, groups: np.ndarray, caption: str) -> str:
    rows = (
        "".join(
            f'<span class="row{group % 2}">{value:g}</span>'
            for value, group in zip(*row, strict=True)
        )
        for row in zip(values, groups, strict=True)
    )
    style = f"grid-template-columns: repeat({values.shape[1]}, auto)"
    matrix = f'<div class="matrix" style="{style}">{"".join(rows)}</div>'
    return f"<div>{matrix}<code>{caption}</code></div>"


def folding(page: Page) -> str:
    x = np.arange(1.0, 13).reshape(2, 2, 3)
    y = np.array([[1.0, 0], [0, 1]] * 3)
    # A product with the identity shows the matrix that the operator makes of its input.
    folded = ol.matmul_with_flatten(ol.to_tensor(x), ol.to_tensor(np.eye(6))).numpy()
    product = ol.matmul_with_flatten(ol.to_tensor(x), ol.to_tensor(y)).numpy()
    owner = np.arange(2)[:, None]
    slices = [_grid(x[i], np.full((2, 3), i), f"x[{i}]") for i in range(2)]
    steps = [
        *slices,
        "<i>\N{RIGHTWARDS ARROW}</i>",
        _grid(folded, owner.repeat(6, 1), f"x {folded.shape}"),
        "<i>@</i>",
        _grid(y, np.full(y.shape, -1), f"y {y.shape}").replace("row1", "plain"),
        "<i>=</i>",
        _grid(product, owner.repeat(2, 1), f"out {product.shape}"),
    ]
    caption = say(
        "With {option}, the first dimension of {shape} gives the rows and the rest the columns.",
        option="<code>x_num_col_dims=1</code>",
        shape=f"<code>x {x.shape}</code>",
    )
    return figure(f'<div class="folding">{"".join(steps)}</div>', caption)


def illustrate(
    app: Sphinx, what: str, path: str, value: object, _: object, lines: list[str]
) -> None:
    """Put a name's picture after its description, before the first section."""
    pictures = {name.path: f"schedule:: {name.short}" for name in public.schedulers()}
    pictures |= {name.path: f"descent:: {name.short}" for name in public.optimizers()}
    pictures["oarlock.matmul_with_flatten"] = "folding::"
    if path in pictures:
        insert_directive(lines, pictures[path])


def setup(app: Sphinx) -> None:
    app.setup_extension("docs._ext.live")
    for draw in (schedule_gallery, folding):
        add_fragment(app, draw)
    app.connect("autodoc-process-docstring", illustrate, priority=400)
