# Distils a converted model from its original. The commands in docs/converting.md make its inputs.
data:
  train: samples.jsonl
  block_size: 512

train:
  init_from: out/fitted
  teacher: HuggingFaceTB/SmolLM2-135M
  trainable: attention
  residual_weight: 10
  steps: 840
  batch_size: 1
  lr: 1e-3
  min_lr_ratio: 0
  warmup_ratio: 0.02
  weight_decay: 0
  eval_every: 280
  eval_rows: 4
