"""What a long job needs and a learner can skip. It is handed plain values, and imports no stage file.

settings    every setting and preset, and how some settings follow from others
flags       the command line, made from the settings
sources     models and data by name, and the fallback for a default that can't be downloaded
config      config.json: what a run records of itself, and whether it may resume
folder      the run folder, with its checkpoint
files       claiming an output folder, and writing so that a kill loses nothing
console     what the user sees: the progress bar, samples and the final table
parallel    several processes
errors      how a command ends: on bad input, on a bug, or on a signal
"""
