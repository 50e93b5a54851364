"""What a long job needs and a learner can skip. There is no reinforcement learning in this package.

settings, flags                 every setting, and the command line made from them
sources, hub, labels            models and data by name
loading, checks                 put together into a trainer, if its export will be faithful
base, released, scorers         what `train.Trainer` inherits
job                             a whole run, from loading to pictures
folder, config, files           the run folder, its settings and its checkpoint
parallel, signals               devices, several processes, and Ctrl-C
metrics, evaluation, display    what is measured, and what the user sees of it
errors, streams                 one line for bad input, a traceback for a bug, and output that may go away
"""

# ruff: noqa: F401 (every name here is public, as run.NAME)
import plot
from run.base import BaseTrainer
from run.config import FORMAT, read_config, saved_settings
from run.display import progress_bar, report, say, show, show_step
from run.errors import Refusal, command_line, out_of_memory
from run.files import replacing, to_json
from run.flags import Parser, converter, parse, parse_flags
from run.folder import FILES, Folder, changing
from run.job import check_not_stuck, loop, whole_run
from run.loading import load
from run.parallel import choose_hardware, gather, in_chunks, my_share, processes, rank
from run.settings import DEFAULTS, PRESETS, Settings, check_setting, flag, setting
from run.signals import defer_interrupts
from run.sources import Sources, T, absolute, shipped
