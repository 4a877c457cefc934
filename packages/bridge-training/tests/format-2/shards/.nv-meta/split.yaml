split_parts:
  train:
  - train-000000.tar
exclude: []
