"""What `memsafe doctor` knows: `facts` reads the machine, `checks` and `settings` judge it, `report` shows it."""

from memsafe._tools.doctor.pagefile_script import PAGEFILE_SCRIPT
from memsafe._tools.doctor.report import Report, examine

__all__ = ["PAGEFILE_SCRIPT", "Report", "examine"]
