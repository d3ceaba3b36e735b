# The groups in which a command's help and the console list settings. A setting is in the first
# group that names it, among those for its kind of run. A group with no `kinds` is for all.
# `compare` leaves out a group that changes no result.
- title: What to tune
  kinds: [tune]
  settings: [in_features, mode, command, kernel, replay, shape_columns, grid, only]
- title: Candidates
  kinds: [tune]
  settings: [candidates, strategy, effort, budget, start_from, arch, check_outputs, scratch, fresh]
- title: Sweep
  kinds: [bench]
  settings: [config, cases, ranks, map, rounds, metric, against, tolerance]
- title: Sample
  kinds: [sample, pack]
  settings: [run, trial, prompt, raw, tokens, passages]
- title: Checkpoint
  kinds: [eval]
  settings: [checkpoint]

- title: Model
  settings: [model, modules, gguf, trust_remote_code]
- title: Goal
  settings: [relative, threshold, share, fit, require, maximize, minimize, metric, against]
- title: Precision
  settings: [config, rules, target, levels, policy, pin, round, kv_cache, kv_tokens, shards]
- title: Search
  settings: [effort, max_trials, strategy, skip_baselines, scores]
- title: Your own test
  settings: [test, command, runtime, figure, pattern, env_prefix, confirm, trust, linger,
             devices_per_trial]
- title: Evidence
  settings: [long_tokens, evidence, blame, tasks, task_options]
- title: Emulator
  settings: [corpus, corpus_field, memory, windows, window_tokens, scored_tokens, score_windows,
             seed, products, protocol]
- title: Files to write
  changes_result: false
  settings: [output, results, checkpoint, save_logs, stats_prefix, stats_config, table, force,
             output_path, to, format]
- title: Where it runs
  settings: [devices, hosts, launcher, ray, python, env, workdir]
- title: When a trial fails
  settings: [timeout, candidate_timeout, retries, check_after, reset_command, reset_timeout]
