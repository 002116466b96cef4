# Format version 1. Every later release must open this folder as it is: never make it again.
format_version: 1
model:
  vocab_size: 300
  hidden_size: 8
  intermediate_size: 16
  num_hidden_layers: 3
  num_attention_heads: 2
  num_key_value_heads: 1
  max_position_embeddings: 64
  tie_word_embeddings: true
  initializer_range: 0.2
  sharing: lckv
  layer_types: 1_2_0
data:
  train: corpus.txt
  block_size: 8
train:
  out_dir: run
  steps: 4
  batch_size: 2
  lr: 3e-2
  log_every: 1
  device: cpu
