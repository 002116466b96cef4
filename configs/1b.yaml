# The standard layout, at TinyLlama's size.
# Point data.train at your corpus and start it with torchrun.
model:
  hidden_size: 2048
  intermediate_size: 5632
  num_hidden_layers: 22
  num_attention_heads: 32
  num_key_value_heads: 4
  max_position_embeddings: 2048
  rms_norm_eps: 1e-5

data:
  train: data/pretrain
  tokenizer: TinyLlama/TinyLlama-1.1B-intermediate-step-1431k-3T
  block_size: 2048
  holdout: 0.001

train:
  epochs: 1
  batch_size: 1024
  accumulation: 32  # with eight GPUs, a micro-batch has four sequences
  lr: 4e-4
  parallel: fsdp
