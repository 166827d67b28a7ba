def mentions_answer(completions, answer, **_):
    """1 if a completion contains the row's `answer` column."""
    return [float(a.lower() in c[0]["content"].lower()) for c, a in zip(completions, answer, strict=True)]
