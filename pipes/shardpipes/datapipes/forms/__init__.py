"""The chain methods of `IterDataPipe`, in a file for each family, and the class forms' bases."""
