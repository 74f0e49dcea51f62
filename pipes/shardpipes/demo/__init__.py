"""`shardpipes demo`: a digit classifier trained on two ranks.

launch  starts the ranks with torchrun
train   the script that each rank runs
model   the classifier
"""
