# Train on Apple silicon.
trainer:
  accelerator: mps
  devices: 1
guard:
  anomaly:
    max_snapshot_mb: 250  # the GPU and the host share one pool of memory
  gradient:
    cpu_seconds: 60  # time to compare the gradient with the CPU's, which shows a wrong kernel
