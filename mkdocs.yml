site_name: forechart
site_description: Predict from a patient's chart at every moment of care, using only what was known then.
site_dir: build/site
use_directory_urls: false  # so that the pages also open from disk

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# The site must ask nothing of a third party. Web fonts would, and so would a `repo_url`.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # the anchors that GitHub gives

hooks: [tools/site_hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            line_length: 88
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/outcome.md
      - tutorials/forecast.md
      - tutorials/screening.md
      - tutorials/warehouse.md
      - tutorials/python.md
      - tutorials/own-model.md
  - How-to guides:
      - Prepare a study:
          - how-to/drafts.md
          - how-to/sql.md
          - how-to/sample-size.md
          - how-to/encoders.md
          - how-to/python.md
      - Run it:
          - how-to/scale.md
          - how-to/offline.md
      - Judge the results:
          - how-to/report.md
          - how-to/comparing.md
      - Use a model:
          - how-to/predict.md
          - how-to/new-data.md
          - how-to/worklist.md
          - how-to/patient-page.md
          - how-to/one-note.md
          - how-to/monitoring.md
      - Serve a model:
          - how-to/service.md
          - how-to/fhir-servers.md
  - Reference:
      - reference/glossary.md
      - Interfaces:
          - reference/commands.md
          - reference/python.md
          - reference/service.md
          - reference/outputs.md
      - Settings:
          - reference/study.md
          - reference/table-mappings.md
          - reference/conditions.md
          - reference/service-settings.md
      - Labels and splits:
          - reference/outcomes.md
          - reference/codes.md
          - reference/splits.md
      - Data formats:
          - reference/formats/README.md
          - reference/formats/tables.md
          - reference/formats/mimic.md
          - reference/formats/meds.md
          - reference/formats/omop.md
          - reference/formats/fhir.md
  - Methods:
      - methods/safety.md
      - methods/models.md
      - methods/mihst.md
      - methods/screening.md
      - methods/leaks.md
      - methods/data-checks.md
      - methods/benchmarks.md
      - methods/architecture.md
  - Changelog: changelog.md
