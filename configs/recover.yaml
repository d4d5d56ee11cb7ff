# A run that mends itself: drop bad batches, and go back to an earlier state where that is not enough.
# Two copies of the weights and the optimizer's state are kept in the CPU's memory.
guard:
  anomaly:
    on_finding: rollback
    on_spike: rollback  # also drops a batch that spikes, and goes back before a divergence is NaN
    max_rollbacks: 5
    lr_backoff: 0.5  # after each divergence
