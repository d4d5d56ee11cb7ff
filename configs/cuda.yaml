# Train on NVIDIA GPUs.
trainer:
  accelerator: cuda
guard:
  gradient:
    cpu_seconds: 30  # time to compare a large model's gradient with the CPU's; 0 skips it
