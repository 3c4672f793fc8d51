"""Sphinx's settings. Its source folder is the repository's root, so that the README is a page."""

project = html_title = "xipc"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
include_patterns = ["*.md", "docs/*.md"]
root_doc, default_role = "docs/contents", "code"
myst_heading_anchors = 3
html_theme, html_show_copyright, html_copy_source = "furo", False, False

autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_member_order = "bysource"
# Users make none of these objects themselves, and overloads would repeat each signature.
autodoc_class_signature, autodoc_typehints = "separated", "description"
autodoc_typehints_description_target = "documented_params"
autodoc_default_options |= {"exclude-members": "__init__, __new__"}
autodoc_default_options |= {"inherited-members": "object, str, list, BaseException, Exception"}
toc_object_entries_show_parents = "hide"
