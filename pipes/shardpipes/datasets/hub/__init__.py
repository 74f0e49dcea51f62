"""`sp.datasets.load`: data sets of the Hugging Face Hub, and local folders in its layout.

Hugging Face's `datasets` only finds the files and their types. The readers of shardpipes read them.

From a name to a description:
    load            the public function
    description     what is known of one config, as plain data
    describe        makes a description from a name or a folder
    pinning         makes it once for a job, and keeps it for later runs
    inference       the features that the files themselves show
    saved           folders from `save_to_disk`
    conversions     the Hub's automatic copies in Parquet
    errors          says what to do about a repository that can't be read

From a description to a pipe:
    splits          makes a split's pipe
    opening         the source for each format of files
    record_formats  JSON, text and tar records as the rows of `datasets`
    csv_rows        the same for CSV
    media_folders   a row for each media file, or for each line of a metadata file
    downloads       indexes small remote files, through local copies
    features        looks up types and class names in features
    casts           gives rows the types of their features
"""
