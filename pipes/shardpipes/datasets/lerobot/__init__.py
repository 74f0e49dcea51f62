"""`sp.datasets.LeRobot`, which reads robot episodes in LeRobot's format v3.

dataset   the function, which chains `read_parquet`, `windows` and the decoding
metadata  reads and checks the folder `meta`, and finds each episode's videos
frames    completes a window with its camera frames and its task
"""
