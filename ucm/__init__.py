"""KV-cache offload for SGLang and vLLM."""

import pkgutil

# Python started inside a checkout imports the checkout, which has no compiled modules. This line,
# repeated in each package that has one, finds them in the installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)
