# Teaches a chat model eight made-up facts. See docs/chat.md.
data:
  train: examples/facts.jsonl
  holdout: 0  # the file is too small to hold out a conversation for validation

train:
  init_from: HuggingFaceTB/SmolLM2-135M-Instruct
  epochs: 8
  batch_size: 4
  lr: 1e-4
  warmup_ratio: 0.1
