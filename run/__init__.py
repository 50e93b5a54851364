"""What a long job needs and a learner can skip. Nothing in this package decides what a step computes."""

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
