"""The outside world, which a learner can skip. These files use the stage files, and are handed the trainer.

settings, defaults, flags     every setting and preset, how some follow from others, and the command line
sources, device               models and data by name, with the fallbacks; where to compute
earlier_runs                  the settings that --resume and --model RUN/model take from a run
rows, prompts, chats          from a user's file to prompts
held_out                      which of those are held out
models, vet                   a user's models, and the checks that they are sound
user_reward, reward_*         a user's reward functions: calling, importing and naming them
loading                       all of those, as the parts of a trainer
metrics, evaluation, verdict  what is measured of a step and on the held-out prompts, and what that says
console, results              what the user sees, and what a run leaves behind
folder, config, files         the run folder, its config.json, and writing so that a kill loses nothing
parallel                      several processes
refusal, errors               bad input, and how a command ends
commands/                     the command lines of the stage files
"""
