site_name: dpengine
site_description: Train a PyTorch model on all of a machine's GPUs from one process
site_dir: build/site
strict: true
use_directory_urls: false # so that the pages also open from a folder; only search needs a server

nav:
  - Home: index.md
  - tutorial.md
  - concepts.md
  - How-to:
      - how-to/losses.md
      - how-to/optimizers.md
      - how-to/evaluation.md
      - how-to/checkpoints.md
      - how-to/logs.md
      - how-to/hooks.md
      - how-to/batches.md
      - how-to/recipes.md
      - how-to/speed.md
      - how-to/data-parallel.md
      - how-to/several-machines.md
      - examples.md
  - Point clouds:
      - point-clouds/minkowski.md
      - point-clouds/voxels.md
      - point-clouds/sparse-networks.md
      - point-clouds/adding-a-data-set.md
      - point-clouds/files.md
      - point-clouds/semantic-kitti.md
      - point-clouds/label-maps.md
      - point-clouds/scan-folders.md
      - point-clouds/scan-contents.md
  - Problems:
      - troubleshooting.md
      - warnings.md
  - Reference:
      - api.md
      - reference/engine.md
      - reference/losses.md
      - reference/data.md
      - reference/hooks.md
      - reference/parallel.md
      - reference/sparse.md
      - reference/minkowski.md
      - reference/lidar.md
      - reference/kitti.md
      - reference/commands.md
  - Background:
      - exactness.md
      - performance.md
      - architecture.md

not_in_nav: /files/**

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the site asks no other server for anything
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

extra_css: [site.css]
hooks: [scripts/site_pages.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            filters: ["!^_", "!^on_", "!state_dict$"]
            heading_level: 2
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
