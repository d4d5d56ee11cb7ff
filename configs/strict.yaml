# Debugging and CI: every finding raises.
guard:
  anomaly:
    on_finding: raise
    on_spike: raise
  gradient:
    on_finding: raise
    every_n_steps: 50  # some faults show only on later batches; a check costs about ten steps
  update:
    on_finding: raise
  learning:
    on_finding: raise
  memory:
    on_finding: raise
