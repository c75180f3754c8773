"""Sphinx's settings, for `make docs`."""

import re

project = html_title = "anyrank"
extensions = ["myst_parser"]
exclude_patterns = ["examples"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
nitpicky = True
smartquotes = False


def add_navigation(app, name, source):
    """The sidebar follows the start page's lists, so that the page itself stays plain Markdown."""
    if name != "index":
        return
    for section in source[0].split("\n## "):
        if links := re.findall(r"^- \[(.+?)\]\((.+?)\.md\)", section, re.MULTILINE):
            entries = "".join(f"{title} <{page}>\n" for title, page in links)
            caption = section.partition("\n")[0]
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}```\n"


def setup(app):
    app.connect("source-read", add_navigation)
