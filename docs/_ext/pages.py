"""A table of contents that cannot leave a page out."""

from pathlib import PurePosixPath

from docutils import nodes
from docutils.statemachine import StringList
from sphinx.application import Sphinx
from sphinx.directives.other import TocTree


class Pages(TocTree):
    """List the pages and folders beside this page; the content gives their order."""

    def run(self) -> list[nodes.Node]:
        here = PurePosixPath(self.env.docname)
        others = (PurePosixPath(page) for page in sorted(self.env.found_docs - {str(here)}))
        found = [
            str(page.relative_to(here.parent))
            for page in others
            if (page.parent if page.name == "index" else page).parent == here.parent
            and page != PurePosixPath("index")
        ]
        order = [*self.content, *found]
        self.content = StringList(sorted(found, key=order.index))
        return super().run()


def setup(app: Sphinx) -> None:
    app.add_directive("pages", Pages)
