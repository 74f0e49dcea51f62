"""Reading `hf://` URLs of repositories, with few requests to the Hugging Face Hub.

The Hub limits API calls, and the "resolve" requests that say where a file's bytes are. So a job
turns each branch or tag into one commit, lists that commit once, and reads only from it.

addresses  takes an `hf://` URL apart
api        the calls to the Hub's API, and what its refusals mean
records    answers that are fetched once, and shared through the cache and between ranks
commits    the commit that a branch or tag stands for in this job
trees      the files of a commit
links      the signed URLs from which large files are downloaded
reading    the backend that reads a file
copies     opens the files that all machines copy whole
"""
