site_name: backsweep
site_description: Every gradient, through time
site_dir: build/site
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
# A GPU run writes these.
not_in_nav: results/cuda.md
exclude_docs: "*.log"

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [scripts/griffe_docstrings.py]
            filters: ["!^_", "^__call__$"]
            group_by_category: false
            inherited_members: true
            members_order: __all__
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
            docstring_section_style: list
            # It cannot see the constructors that our cells inherit. tests/test_docstrings.py checks the names.
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }

nav:
  - Start:
      - index.md
      - check.md
      - errors.md
      - coming-from.md
      - limits.md
  - Recurrent models:
      - layers.md
      - gradients.md
      - state.md
      - cells.md
  - Training and analysis:
      - per-sample.md
      - descent.md
      - curvature.md
      - continual.md
  - Equations:
      - ode.md
      - driven.md
      - pharmacometrics.md
  - In practice:
      - compile.md
      - distributed.md
      - export.md
      - integrations.md
      - avalanche.md
  - Reference:
      - api/backsweep.md
      - api/nn.md
      - api/descent.md
      - api/continual.md
      - api/ode.md
      - api/integrations.md
  - Inside:
      - backends.md
      - architecture.md
      - performance.md
      - results/cpu.md
