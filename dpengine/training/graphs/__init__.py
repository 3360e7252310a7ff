"""CUDA graphs: replaying the forward and backward of a replica without Python."""
