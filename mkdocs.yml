site_name: optap
site_description: Tap a neural network while it serves
use_directory_urls: false  # so that site/index.html also opens from the disk
exclude_docs: /hooks/
not_in_nav: /repository/
hooks:
  - docs/hooks/outside_links.py
  - docs/hooks/reference.py

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the theme would fetch its fonts from another host
  palette: {primary: teal}
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as repository hosts do

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: null
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - My service is slow:
      - run.md
      - advice.md
      - tune.md
      - analysis.md
  - This request was slow:
      - requests.md
      - dashboards.md
  - Did my change slow it?:
      - diff.md
  - Are its numbers right?:
      - compare.md
      - ranges.md
  - Make it smaller:
      - quantization.md
      - inputs.md
      - training.md
  - Reference:
      - tap.md
      - sessions.md
      - litert.md
      - onnx.md
      - pytorch.md
      - log-format.md
      - reference.md
  - Internals:
      - extending.md
      - bus.md
      - architecture.md
      - benchmarks.md
