seed_everything: 0
model:
  name: HuggingFaceTB/SmolLM2-135M
optimizer:
  class_path: torch.optim.AdamW
  init_args:
    lr: 1.0e-4
trainer:
  max_steps: 10
  log_every_n_steps: 1
  gradient_clip_val: 1.0
  default_root_dir: finetuned
  strategy:
    class_path: lightning_safety.FSDP2SafeStrategy
    init_args:
      activation_checkpointing: selective
      timeout: 600
  callbacks:
    - class_path: lightning_safety.ThroughputMeter
    - class_path: lightning_safety.MemoryMonitor
    - class_path: lightning_safety.GradientHealthMonitor
      init_args:
        skip_spikes: true
    - class_path: lightning_safety.RouterMonitor
    - class_path: lightning_safety.PreemptionCheckpoint
    - class_path: lightning_safety.Watchdog
    - class_path: lightning_safety.CrashReporter
