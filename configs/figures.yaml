# What a figure's name says of it. The first entry with a glob that matches counts.
#   cost:    whether it tells of speed or size, and not of accuracy
#   higher:  whether more is better, where the goal does not say
#   top:     the most that it can be
#   percent: whether it is printed as a percentage
- names: ["top[15]_min", "top[15]_p5", "top[15]_median", "top[15]_mean", "top[15]_max"]
  higher: true
  top: 100
  percent: true
- {names: [pcc, "*_pcc", "pcc_*"], higher: true, top: 1}
- {names: [acc, "*_acc", "acc_*", "*accuracy*", "top[15]", "top[15]_*"], higher: true}
- {names: [greedy_tokens], higher: true}
- names: [kl, kl_p99, ppl, "*perplexity*", "*loss*", "*error*", wer, mse, rmse, mae]
  higher: false
- names: ["*per_s*", "*_s_u", fps, tps, qps, "*throughput*", "*speed*", "*flops", lowered_share]
  cost: true
  higher: true
- names: [ms, us, "*_ms", "*_us", "*_ns", "*seconds", "*latency*", "*time", "*cycles",
          "*bytes", "*memory*", "*_[kmg]b"]
  cost: true
  higher: false
