site_name: opreg
site_dir: build/site
strict: true
hooks: [docs/hooks.py]
exclude_docs: "*.py"
validation:
  nav: {omitted_files: warn}
  links: {anchors: warn, unrecognized_links: warn}
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., reference]
          options:
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            line_length: 90
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - Home: index.md
  - Getting started:
      - Tutorial: tutorial.md
      - In transformers: transformers.md
      - In vLLM: vllm.md
      - For flash_attn code: flash-attn.md
      - Glossary: glossary.md
  - Operators:
      - RoPE and cache writes: operators.md
      - Attention: attention.md
      - Recurrent layers: recurrent-layers.md
      - Norms and gated activations: norms-and-gate.md
      - Managing a cache: managing-a-cache.md
      - Caches of 8, 6 and 4 bits: small-caches.md
      - Errors and accuracy: errors-and-accuracy.md
      - API reference: api.md
  - Guides:
      - RoPE for real models: rope.md
      - Images and video: vision.md
      - Speculative decoding: speculation.md
      - Latent attention (MLA): mla.md
      - Training: training.md
      - torch.compile, graphs and DTensor: integration.md
      - The example engine: engine.md
      - Checking a port: checking-a-port.md
  - Backends:
      - Backends and their limits: backends.md
      - Builds and warm-up: builds.md
      - Selection and configuration: configuration.md
      - Performance: performance.md
      - Benchmark results: results.md
  - Extending:
      - Writing a backend: writing-a-backend.md
      - Architecture: architecture.md
      - How attention is scheduled: schedule.md
      - Adding an operator or option: adding.md
      - Contributing: contributing.md
  - Changelog: changelog.md
