"""`sp.datasets.load`: data sets of the Hugging Face Hub, and local folders in its layout.

Hugging Face's `datasets` only finds the files and their types. The readers of shardpipes read them.

load         the public function
description  what is known of one config, as plain data
describe     makes a description from a name or a folder
splits       makes a split's pipe from a description
"""
