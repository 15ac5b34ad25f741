"""Link our names, in the first column of the porting guide's tables, to their pages."""

import re

from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx

from doctests import public

GUIDE = "guides/porting"
# A name that is called or stands alone, which a keyword argument does not.
_NAME = re.compile(r"\w+(?=\(|$)")


def link_names(app: Sphinx, doctree: nodes.document) -> None:
    if app.env.docname != GUIDE:
        return
    (base,) = (name for name in public.names() if name.short == "Optimizer")
    ours = [name for name in public.names() if name.page not in public.FRONTS]
    paths = {name.short: name.path for name in (*ours, *public.members(base))}
    for row in doctree.findall(nodes.row):
        for code in list(row[0].findall(nodes.literal)):
            name = _NAME.search(code.astext())
            if name and name[0] in paths:
                target = paths[name[0]]
                link = pending_xref(refdomain="py", reftype="obj", reftarget=target, refdoc=GUIDE)
                link += code.deepcopy()
                code.parent.replace(code, link)


def setup(app: Sphinx) -> None:
    app.connect("doctree-read", link_names)
