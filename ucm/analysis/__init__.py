"""Offline tools: sizing from request traces, and reports from server logs."""

import pkgutil

# Inside a checkout, the extension module is in the installed copy of this package.
__path__ = pkgutil.extend_path(__path__, __name__)
