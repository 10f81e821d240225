"""Refuses, when it is imported, a release of transformers that the adapter does not serve."""

import transformers
from packaging.version import Version

OLDEST = "5.0"

if Version(transformers.__version__).release < Version(OLDEST).release:
    raise ImportError(
        f'attn_implementation="anyattn" needs transformers {OLDEST} or later, but {transformers.__version__} is '
        'installed. Upgrade it, or call anyattn.patch() and load the model with attn_implementation="sdpa"'
    )
