"""What simulations and samplers need: `gm.linalg`, `gm.fft` and `gm.special`."""
