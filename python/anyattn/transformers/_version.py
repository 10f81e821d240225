"""Says which release of transformers is installed. Importing it refuses one that the adapter does not serve."""

import transformers
from packaging.version import Version

RELEASE = Version(transformers.__version__).release

if RELEASE < (5,):
    raise ImportError(
        f'attn_implementation="anyattn" needs transformers 5.0 or later, but {transformers.__version__} is '
        'installed. Upgrade it, or call anyattn.patch() and load the model with attn_implementation="sdpa"'
    )
