"""What ships as data: models, policies, targets, devices, sweeps and the default text."""
