"""Benchmarks against other loaders. Run them with `make bench`."""

import os
import sys
from pathlib import Path

# For the loopback server and the memory probe of the tests.
sys.path.append(str(Path(__file__).parent.parent / "tests"))

# Nothing here may use more cores than it is given, or reach beyond loopback, except to download
# one tokenizer.
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    LITDATA_DISABLE_VERSION_CHECK="1",
    AWS_EC2_METADATA_DISABLED="true",
    OMP_NUM_THREADS="1",
)
