# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: auto
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks:
  - class_path: lightning_guard.Guard
    init_args:
      anomaly:
        class_path: lightning_guard.AnomalyLocator
        init_args:
          on_finding: rollback
          on_spike: rollback
          ignore: []
          patience: 10
          max_rollbacks: 2
          lr_backoff: 0.25
          rerun: true
          max_snapshot_mb: 1000.0
          max_bundles: 3
          max_bundle_mb: 1000.0
          timeout_seconds: 600.0
      gradient:
        class_path: lightning_guard.GradientMeanCheck
        init_args:
          on_finding: warn
          ignore: []
          batch_sizes: null
          every_n_steps: null
          split_batch: null
          cpu_seconds: 10.0
          max_seconds: 30.0
      update:
        class_path: lightning_guard.UpdateCheck
        init_args:
          on_finding: warn
          ignore: []
          patience: 20
      memory:
        class_path: lightning_guard.MemoryTracker
        init_args:
          on_finding: warn
          ignore: []
      clipping: true
      exact_accumulation: false
      notify: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: b
  enable_autolog_hparams: true
  model_registry: null
data: null
optimizer: null
lr_scheduler: null
ckpt_path: null
weights_only: null
