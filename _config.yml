title: Vision Models with TVM
author: the book's contributors
copyright: "2027"
only_build_toc_files: false # a page that is missing from _toc.yml then fails the build

execute:
  execute_notebooks: "off" # d2py.book.extension executes the pages before MyST-NB renders them

parse:
  myst_enable_extensions: [colon_fence, deflist, dollarmath]

sphinx:
  extra_extensions: [sphinx.ext.autodoc, d2py.book.extension]
  config:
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
    default_role: code
    html_math_renderer: mathml
    html_title: Vision Models with TVM
    html_static_path: [doc/_static]
    html_css_files: [book.css]
    html_theme_options:
      navbar_persistent: [] # or a second search bar appears, and the menu does not open on a phone
      search_bar_text: Search this book...
      use_download_button: true
      home_page_in_toc: true
