# LCKV at 50M parameters, on whyNLP/LCKV's WikiText-103 recipe.
# docs/training.md says how to get the data.
model:
  hidden_size: 512
  intermediate_size: 1024
  num_hidden_layers: 8
  num_attention_heads: 8
  num_key_value_heads: 4
  max_position_embeddings: 1024
  rms_norm_eps: 1e-5
  layer_types: sandwich-top-3  # 0_6_6_6_6_6_6_7

data:
  train: data/wikitext103-train.jsonl
  validation: data/wikitext103-validation.jsonl
  tokenizer: TinyLlama/TinyLlama-1.1B-intermediate-step-1431k-3T
  block_size: 1024
  bos_each_row: true

train:
  epochs: 3
  batch_size: 32
  lr: 3e-4
  min_lr_ratio: 0
  warmup_ratio: 0.015
  weight_decay: 0.1
