# Train on the CPU.
trainer:
  accelerator: cpu
guard:
  anomaly:
    max_snapshot_mb: 500  # copies for a rerun share RAM with the model and the loader's workers
