"""`shardpipes demo`: a digit classifier trained on two ranks."""
