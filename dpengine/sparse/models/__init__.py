"""Networks for point clouds, on the built-in layers or on MinkowskiEngine's."""
