import sgbt

project = "sgbt"
author = "The sgbt developers"
copyright = "2027, the sgbt developers"
release = sgbt.__version__

extensions = [
    "myst_parser",
    "numpydoc",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx_gallery.gen_gallery",
]
exclude_patterns = ["_build"]
html_theme = "furo"
html_title = "sgbt"
default_role = "py:obj"
smartquotes = False
myst_heading_anchors = 3

autodoc_mock_imports = ["nvflare"]
autodoc_typehints = "none"
numpydoc_show_class_members = False

sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "gallery",
    "filename_pattern": r"\.py$",
    "ignore_pattern": "flower|nvflare",
    "download_all_examples": False,
    "write_computation_times": False,
}
