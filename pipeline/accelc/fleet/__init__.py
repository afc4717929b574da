"""Workers on other machines, reached through Dask. A single machine imports none of this."""

from accelc.support.packages import require_extra

require_extra("fleet", "A fleet")
