"""Workers on other machines, reached through Dask. A single machine imports none of this."""

from importlib.util import find_spec

from accelc.runtime.errors import UnavailableError

for _package in ("distributed", "cryptography"):
    if find_spec(_package) is None:
        raise UnavailableError(
            f"A fleet needs the package {_package}.", 'In accelc\'s checkout, run: pip install ".[fleet]"'
        )
