"""Plain nn.Modules that import only torch."""
