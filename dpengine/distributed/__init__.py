"""Several processes, as torchrun starts them, behind the `World` interface."""
