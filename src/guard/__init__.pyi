from guard.api.machine import assert_within_limits as assert_within_limits
from guard.api.machine import calibrate_batch_size as calibrate_batch_size
from guard.api.machine import hardware_profile as hardware_profile
from guard.api.modules import load_modules as load_modules
from guard.api.notebook import RunManifest as RunManifest
from guard.api.script import checkpoint as checkpoint
from guard.api.script import log as log
from guard.api.script import output_dir as output_dir
from guard.api.script import save as save
from guard.api.script import seed_everything as seed_everything
from guard.api.stopping import should_stop as should_stop
from guard.core.errors import GuardError as GuardError
from guard.core.errors import ResourceLimitError as ResourceLimitError

__version__: str
