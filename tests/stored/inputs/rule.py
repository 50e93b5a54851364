def length(prompts, completions, tasks):
    return [len(text) for text in completions]
