# Everyday training: stop at the first NaN with its cause, and only warn about the rest.
# These are the defaults; copy this file to start your own.
guard:
  anomaly:
    on_finding: raise  # raise | stop | skip | rollback | warn
    on_spike: warn
  gradient:
    on_finding: warn  # raise | stop | warn
  update:
    on_finding: warn  # raise | stop | warn
  learning:
    on_finding: warn  # raise | stop | warn
  progress:
    stall_seconds: 300
  memory:
    on_finding: warn  # raise | stop | warn
  clipping: true
  exact_accumulation: false
