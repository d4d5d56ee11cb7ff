# Embeddings with sparse=True: clip their gradients by value, without making them dense.
guard:
  clipping: true
trainer:
  # These replace an earlier file's limit. To keep yours, name your file after this one.
  gradient_clip_val: 1.0
  gradient_clip_algorithm: value  # norm works too
