lr: 3e-4
