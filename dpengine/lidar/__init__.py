"""Segmentation of labelled point clouds: the parts that don't depend on one data set.

A scan is one point cloud, with a row of x, y, z and remission (the strength of the returned light)
for each point. `dpengine.kitti` builds on this package, and exports its public names.
"""
