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
  - Concepts: concepts.md
  - From torchdata: migration.md
  - Get data in:
      - Look at data and pipes: inspecting.md
      - Read local files: files.md
      - Read remote files: remote.md
      - Read Parquet: tables.md
      - Read Arrow and MDS: arrow-mds.md
      - Read CSV: csv.md
      - Read HDF5 and Zarr: arrays.md
      - Read other formats: formats.md
      - Decode images and audio: media.md
      - Batch speech: speech.md
      - Decode video: video.md
      - Use a prebuilt data set: datasets.md
      - Load a Hub data set: hub.md
      - Robot episodes: robots.md
      - Write shards: writing.md
  - Shape it:
      - Transform, batch and split: stages.md
      - Batch by length, cut clips: batching.md
      - Choose a shuffle: shuffling.md
      - Mix corpora: mixing.md
      - Tokenize texts and chats: tokenizing.md
      - Pack documents: packing.md
      - Tokenize once: tokens.md
  - Train:
      - Use a trainer: trainers.md
      - Train on several ranks: ranks.md
      - Save and resume: resuming.md
      - Change the number of GPUs: lanes.md
      - Make loading faster: workers.md
      - Load on other machines with Ray: ray.md
      - Check a pipe: audit.md
      - Pretrain a language model: pretraining.md
      - Fine-tune a language model: fine-tuning.md
  - Look up:
      - API reference: reference.md
      - Promises and rules: promises.md
      - Warnings: warnings.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
