"""BatchNorm across replicas: synced statistics, and merged running statistics."""
