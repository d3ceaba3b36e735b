# What a model is asked when it writes its own calibration text. {word} is from the corpus.
requests:
  - Explain {word} in detail.
  - Write a short story in which {word} matters.
  - Write a function that deals with {word}, and document it.
  - Write a page of a manual about {word}.
  - Compare {word} with something like it, in a table.
  - Write a conversation between two people who disagree about {word}.
  - Set a maths problem about {word}, and solve it step by step.
  - Write a news report about {word}.
  - Write an old-fashioned letter that mentions {word}.
  - What is the history of {word}?
  - Write a paragraph about {word} in a language other than English.
  - Give me practical advice about {word}.
  - Write the abstract of a scientific paper on {word}.
  - Write a poem about {word}.

# What `mpconsole sample` asks, unless it is given a prompt.
prompts:
  - Why does ice float on water?
  - Write a Python function that merges two sorted lists.
  - Tell me a short story about a lighthouse.
