"""Every use of a private PyTorch API, by topic, and the walks that all packages share.

Each API is checked at its first use, and none can fail the import. If it is missing or has changed,
a shortcut (`has`) gives way to a slower path, and anything else (`require`) raises. What a module
here defines without an underscore is `_torch.name` elsewhere.
"""

from backsweep._torch._checkpoints import *
from backsweep._torch._checks import *
from backsweep._torch._context import *
from backsweep._torch._dispatch import *
from backsweep._torch._engine import *
from backsweep._torch._forward_mode import *
from backsweep._torch._modules import *
from backsweep._torch._nodes import *
from backsweep._torch._rnn import *
from backsweep._torch._transforms import *
from backsweep._torch._trees import *
from backsweep._torch._walk import *
