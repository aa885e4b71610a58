"""Chooses whatever the user left open, for the shortest predicted step that fits in memory.

`planner.choose_plan` is the entry point. A search has four steps:

- `layer_costs` makes a *profile*: what each block costs under one split of a layer by `tp`, `cp` and `ep`.
- `candidates` lists the meshes, ZeRO stages, microbatch counts and schedules, and `estimate` predicts each
  from a profile by arithmetic alone.
- `layouts` chooses each op's strategy along `tp` and along axes with no role, by an integer program.
- `selection` compiles the best estimates, and keeps the fastest that fits.
"""
