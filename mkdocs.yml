site_name: loopjax
use_directory_urls: false
theme:
  font: false
  features: [navigation.tabs, navigation.footer, content.code.copy]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Home: index.md
  - Tutorials:
      - tutorials/train-and-look-inside.md
      - tutorials/loop-a-released-model.md
      - tutorials/write-a-cell.md
      - tutorials/solve-puzzles.md
      - tutorials/go-to-a-pod.md
  - Guides:
      - guides/install.md
      - guides/notebooks.md
      - guides/training.md
      - guides/campaigns.md
      - guides/data.md
      - guides/finetuning.md
      - guides/studies.md
      - guides/pretrained.md
      - guides/convert.md
      - guides/generation.md
      - guides/evaluation.md
      - guides/model.md
      - guides/diagnose.md
      - guides/halting.md
      - guides/fixed-points.md
      - guides/reuse.md
      - guides/loopformer.md
      - guides/memory.md
      - guides/experts.md
      - guides/puzzles.md
      - guides/families.md
      - guides/cells.md
      - guides/own-network.md
      - guides/accelerators.md
      - guides/planning.md
      - guides/pods.md
      - guides/buckets.md
      - guides/speed.md
  - Reference:
      - reference/commands.md
      - reference/config.md
      - reference/tasks.md
      - reference/api.md
      - reference/benchmarks.md
      - reference/metrics.md
      - reference/formats.md
      - reference/limits.md
      - reference/glossary.md
      - reference/architecture.md
  - Results:
      - results/mealy.md
      - results/maze.md
      - results/halting.md
      - results/loopformer.md
      - results/memory.md
      - results/puzzles.md
      - results/contrast.md
      - results/families.md
      - results/convert.md
      - results/reuse.md
      - results/pretraining.md
      - results/scaling.md
      - results/checks.md
      - results/performance.md
      - results/planning.md
