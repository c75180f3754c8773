name: wsd
decay_fraction: 0.2
