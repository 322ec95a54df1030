title: Vision Models with TVM
author: the book's contributors
copyright: "2027"
only_build_toc_files: false # a page that is missing from _toc.yml then fails the build

repository:
  url: "" # where readers get the book; if empty, git's remote `origin`, or else a source archive
  branch: main
html:
  baseurl: "" # where the site is published; the links in a downloaded notebook lead there

execute:
  execute_notebooks: "off" # tools/extension.py executes the pages before MyST-NB renders them

parse:
  myst_enable_extensions: [colon_fence, deflist, dollarmath]

sphinx:
  config:
    extensions: # Jupyter Book's own, less Thebe, which points to another host
      - sphinx_togglebutton
      - sphinx_copybutton
      - myst_nb
      - jupyter_book
      - sphinx_comments
      - sphinx_external_toc
      - sphinx_design
      - sphinx_book_theme
      - sphinx.ext.autodoc
      - sphinx.ext.napoleon
      - tools.extension
    include_patterns: ["doc/**.md"]
    exclude_patterns: [doc/_template.md, "**.ipynb_checkpoints", .venv, _build, _scratch]
    nb_custom_formats:
      .md: [myst_nb.core.read.standard_nb_read, {}]
    nb_render_markdown_format: myst
    nb_code_prompt_show: Show the code
    nb_code_prompt_hide: Hide the code
    myst_heading_anchors: 3
    autodoc_member_order: bysource
    autodoc_typehints: none
    autodoc_preserve_defaults: true
    napoleon_use_ivar: true
    toc_object_entries: false
    default_role: code
    html_math_renderer: mathml
    html_title: Vision Models with TVM
    html_static_path: [doc/_static]
    html_css_files: [book.css]
    html_js_files: [book.js]
    html_theme_options:
      navbar_persistent: [] # or a second search bar appears, and the menu does not open on a phone
      search_bar_text: Search this book...
      use_download_button: true
      home_page_in_toc: true
