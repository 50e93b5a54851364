def near(completions, answer):
    return [-abs(len(text) - number) for text, number in zip(completions, answer, strict=True)]
