"""Several processes, as torchrun starts them, behind `parallel.team.Team`."""
