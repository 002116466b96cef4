# Distils a converted model from its original. docs/converting.md has the commands before this one.
data:
  train: samples.jsonl
  block_size: 512

train:
  init_from: out/fitted
  teacher: HuggingFaceTB/SmolLM2-135M
  trainable: attention
  steps: 1100
  batch_size: 1
  lr: 6e-4
  min_lr_ratio: 0
  warmup_ratio: 0.02
  weight_decay: 0
  eval_every: 250
  eval_rows: 4
