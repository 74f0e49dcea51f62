"""Listing and opening local and remote files, and the disk cache for the remote ones.

Most callers need only `paths.expand`, which lists files, and `store.Store`, which opens them.

Listing:
    paths            expands the paths that a user gives into a list of files
    local, listing   list local and remote folders and globs
    index_pages      lists an HTTP folder or glob from the server's index pages
    files            a listed file, a byte range of it, and which files of a folder are data
    sidecar          finds a sidecar file, such as the .idx next to a .bin
    single_url       opens one URL without listing it
    urls             parses URLs, and removes their credentials for messages

Reading:
    store            opens listed files
    streams          seekable streams over a remote file, which choose the byte ranges to request
    cached_reader    reads a byte range through the cache, and downloads it there
    uncached_reader  reads a byte range with `cache_limit=0`, or on a full disk
    compression      gzip, bzip2, xz and zstd

Writing:
    outputs          the contract of a folder that is written to, and the local one
    remote_output    such a folder at an fsspec URL; picks the output for a path or URL

The cache:
    cache            its folder, its locks, and building a file once across processes
    eviction         deletes downloads, for `cache_limit` or for room on the disk
    old_copies       deletes the copies of a changed file that no running job reads

The network:
    transfer         downloads that resume after a failure; picks the backend for a URL
    web, s3          the HTTP and S3 backends
    hub              the backend and the listings for the Hugging Face Hub
    filesystems      the backend for any other fsspec protocol
    http_options     checks the options for HTTP URLs
    connections      HTTP connection pools and proxies
    responses        the metadata and the errors that all backends share
    rate_limits      the RateLimit header
    retries          which failures to retry, and for how long

Threads:
    progress         the progress bar for listing and counting
    background       the prefetch queue
    daemon_pool      a pool of daemon threads
"""
