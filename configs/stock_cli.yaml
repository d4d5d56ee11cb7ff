# Adds the callback to a stock LightningCLI. GuardCLI and lightning-guard already have one.
# Name this file after your own: `callbacks+` appends, and a later `callbacks` replaces the list.
trainer:
  callbacks+:
    - class_path: lightning_guard.Guard
      init_args:
        anomaly:
          class_path: lightning_guard.AnomalyLocator
          init_args:
            on_finding: raise  # raise | stop | skip | warn
        gradient: true
        update: true
        learning: true
        progress: true
        memory: true
        clipping: true
