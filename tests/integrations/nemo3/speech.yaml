trainer:
  accelerator: cpu
  devices: 1
  max_steps: 4
  log_every_n_steps: 1
  logger: false
  enable_checkpointing: false

exp_manager:
  explicit_log_dir: run

model:
  sample_rate: 16000
  labels: [" ", a, b, c]
  train_ds:
    manifest_filepath: manifest.json
    sample_rate: ${model.sample_rate}
    labels: ${model.labels}
    batch_size: 2
    shuffle: false
    num_workers: 0
  preprocessor:
    _target_: nemo.collections.asr.modules.AudioToMelSpectrogramPreprocessor
    features: 16
  encoder:
    _target_: nemo.collections.asr.modules.ConvASREncoder
    feat_in: 16
    activation: relu
    jasper:
      - {filters: 16, repeat: 1, kernel: [3], stride: [1], dilation: [1], dropout: 0.0, residual: false}
  decoder:
    _target_: nemo.collections.asr.modules.ConvASRDecoder
    feat_in: 16
    num_classes: 4
    vocabulary: ${model.labels}
  optim:
    name: adamw
    lr: 0.001
