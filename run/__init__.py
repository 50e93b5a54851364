"""What a long job needs and a learner can skip. It supplies the settings, and computes no part of a step.

settings    every setting and preset, and the rules by which some settings follow from others
implied     tells the settings that were worked out from those that were given
flags       the command line, made from the settings
sources     models and data by name, and the fallback for a default that can't be downloaded
labels      texts with their labels, for examples/finetune.py
loading     from settings to a trainer
job         a whole run: measure, train with checkpoints, measure again, and write the results
folder      the run folder, with its lock and its checkpoint
reports     what is measured, and what the user sees of it
parallel    devices, and several processes
errors      one line for bad input, and a traceback for a bug
compat      released names that the project itself no longer uses
"""

# ruff: noqa: F401 (every name here is public, as run.NAME)
import plot
from run import reports
from run.compat import BaseTrainer, in_chunks
from run.errors import Refusal, command_line, out_of_memory
from run.flags import Parser, converter, parse, parse_flags, saved_settings
from run.folder import FILES, FORMAT, Folder, changing, read_config, replacing, to_json
from run.job import check_not_stuck, defer_interrupts, loop, whole_run
from run.loading import load, load_reference
from run.parallel import choose_hardware, gather, my_share, processes, rank
from run.reports import progress_bar, report, say, show, show_step
from run.settings import DEFAULTS, PRESETS, Settings, check_setting, flag, setting, settled
from run.sources import Sources, T, absolute, shipped
