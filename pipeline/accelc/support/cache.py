"""Where accelc keeps what belongs to the user rather than to one project."""

import os
from pathlib import Path

import platformdirs


def data_folder() -> Path:
    """Holds vendor environments."""
    home = os.environ.get("ACCELC_HOME")
    return Path(home).expanduser().absolute() if home else platformdirs.user_data_path("accelc", appauthor=False)


def cache_folder() -> Path:
    """Holds exports and builds. Deleting it costs only time."""
    if os.environ.get("ACCELC_HOME"):
        return data_folder() / "cache"
    return platformdirs.user_cache_path("accelc", appauthor=False)
