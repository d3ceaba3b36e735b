about: tt-xla's LLM benchmark, where a tied head can be lowered too
extends: tt-xla
unties_head: true
