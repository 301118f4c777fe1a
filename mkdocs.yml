site_name: chunkpca
site_description: Exact PCA of data larger than memory
# The site also works when it is opened from disk.
use_directory_urls: false

theme:
  name: material
  font: false  # nothing is loaded from the network
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [theme/manual.css]
exclude_docs: theme/python/

nav:
  - Start here: index.md
  - Guides:
      - Cells: guides/cells.md
      - Climate: guides/climate.md
      - Embeddings: guides/embeddings.md
      - Imagery: guides/imagery.md
      - Genotypes: guides/genotypes.md
      - Tables: guides/tables.md
      - recipes.md
      - switching.md
  - Look up:
      - inputs.md
      - tables.md
      - fields.md
      - cells.md
      - remote.md
      - steps.md
      - outputs.md
      - understanding.md
      - accuracy.md
      - scale.md
      - speed.md
      - glossary.md
  - Reference:
      - reference/pca.md
      - reference/source.md
      - reference/steps.md
      - reference/moments.md
      - reference/plot.md
      - cli.md
      - format.md
      - architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      custom_templates: docs/theme
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_section_style: list
            filters: ["!^_"]
            line_length: 88
            members_order: source
            group_by_category: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
