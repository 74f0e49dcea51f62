"""`shardpipes demo`, which has two halves. The first trains a digit classifier on two ranks.

launch    starts the ranks with torchrun
train     the script that each rank runs

The second kills a run on three ranks, and resumes it on two.

recovery  starts both runs, and counts their tokens
pretrain  the script that each rank runs
corpus    its data

model     the models of both halves
"""
