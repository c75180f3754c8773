name: onecycle
warmup_fraction: 0.3
