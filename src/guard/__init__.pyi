from guard.api.modules import load_modules as load_modules
from guard.api.notebook import RunManifest as RunManifest
from guard.api.script import checkpoint as checkpoint
from guard.api.script import log as log
from guard.api.script import output_dir as output_dir
from guard.api.script import save as save
from guard.api.script import seed_everything as seed_everything
from guard.api.stopping import should_stop as should_stop
from guard.core.errors import GuardError as GuardError

__version__: str
