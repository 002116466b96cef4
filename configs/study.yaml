# `bench.py study` trains this model in several layouts, each on the same number of tokens.
model:
  vocab_size: 2048
  hidden_size: 128
  intermediate_size: 352
  num_hidden_layers: 8
  num_attention_heads: 4
  num_key_value_heads: 2
  max_position_embeddings: 1024
  tie_word_embeddings: true

data:
  train: python-stdlib  # the source of Python's standard library
  holdout: 0.02
  block_size: 128

train:
  steps: 2400
  batch_size: 8
  lr: 2e-3
  warmup_ratio: 0.05
  log_every: 20
  eval_every: 800
  eval_rows: 32
  save_every: 100
