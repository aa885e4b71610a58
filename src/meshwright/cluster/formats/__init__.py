"""Files that describe a cluster: ours, Paddle's, and the output of NVIDIA's tools."""
