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
  - Glossary: glossary.md
  - Questions:
      - What should I change?: advice.md
      - Why is p99 slow?: slow-requests.md
      - Which layer is slow?: layers.md
      - Gate a pull request: diff.md
      - Ship int8: quantization.md
      - Find a NaN: nan.md
      - Dashboards: dashboards.md
      - Write an observer, sink or engine: extending.md
  - "Reference: ways in":
      - run.md
      - requests.md
      - live.md
      - tap.md
      - tap-litert.md
      - pytorch.md
      - sessions.md
      - inputs.md
      - onnx.md
      - configuration.md
      - production.md
  - "Reference: timing":
      - analysis.md
      - report.md
      - compare.md
      - tune.md
      - timing.md
      - counters.md
      - log-format.md
  - "Reference: values":
      - ranges.md
      - accuracy.md
      - on-device.md
      - watching.md
      - training.md
  - "Reference: commands and API":
      - Commands: reference/commands.md
      - instrument: reference/instrument.md
      - sinks: reference/sinks.md
      - runtime: reference/runtime.md
  - Inside optap:
      - bus.md
      - backends.md
      - architecture.md
      - benchmarks.md
