site_name: shardpipes
site_dir: build/site
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

exclude_docs: generated_docstrings.py
theme: readthedocs
extra_css: [site.css]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [pipes]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            inherited_members: true
            merge_init_into_class: true
            extensions: [docs/generated_docstrings.py]
            filters: ["!^_", "^__getitem__$"]

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Coming from another loader: switching.md
  - Get data in:
      - Files: files.md
      - Remote files: remote.md
      - Tables and arrays: tables.md
      - Data sets by name: datasets.md
      - Images: images.md
      - Speech: speech.md
      - Video: video.md
      - Robot episodes: robots.md
      - Your own format: formats.md
      - Write shards: writing.md
  - Shape it:
      - Transform and split: stages.md
      - Batch by length: batching.md
      - Mix data sets: mixing.md
  - Train:
      - Several GPUs: ranks.md
      - Save and resume: resuming.md
      - Use a trainer: trainers.md
      - Pretrain a language model: pretraining.md
      - Fine-tune a language model: fine-tuning.md
      - Check a pipe: checking.md
  - Tune:
      - Make loading faster: tuning/speed.md
      - Load on other machines: tuning/ray.md
      - How an epoch is divided: tuning/concepts.md
      - Choose a shuffle: tuning/shuffling.md
      - Index large data: tuning/indexes.md
      - Same batches on any GPUs: tuning/lanes.md
  - Reference:
      - Promises: promises.md
      - API: reference/api.md
      - Warnings: warnings.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
  - Rules of reading:
      - reference/files.md
      - reference/remote.md
      - reference/tables.md
      - reference/csv.md
      - reference/arrow-mds.md
      - reference/arrays.md
      - reference/formats.md
      - reference/media.md
      - reference/video.md
      - reference/datasets.md
      - reference/hub.md
      - reference/robots.md
      - reference/tokens.md
      - reference/writing.md
  - Rules of stages:
      - reference/stages.md
      - reference/shuffling.md
      - reference/batching.md
      - reference/mixing.md
      - reference/tokenizing.md
      - reference/packing.md
      - reference/datapipes.md
  - Rules of training:
      - reference/ranks.md
      - reference/resuming.md
      - reference/state-format.md
      - reference/lanes.md
      - reference/workers.md
      - reference/ray.md
      - reference/trainers.md
      - reference/trl.md
      - reference/inspecting.md
