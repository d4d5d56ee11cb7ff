# A long run that nobody watches: keep going where that is safe, and record why.
# Afterwards: lightning-guard report lightning_logs
guard:
  anomaly:
    on_finding: skip  # drop a batch that gives a NaN or Inf
    on_spike: warn  # a hard batch is not always a bad one
    patience: 25  # more bad batches in a row end the run
    max_bundles: 10
  gradient:
    on_finding: warn
    every_n_steps: 5000
  update:
    on_finding: warn
  learning:
    on_finding: warn
  memory:
    on_finding: warn  # "stop" saves a checkpoint and ends the run, even for a slow leak
