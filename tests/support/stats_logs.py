"""Lines as nvdlfw_inspect writes them."""


def stats_line(layer, statistic, iteration, value):
    name = f"model.encoder.layers.{layer}.self_attention.layernorm_qkv_{statistic}"
    fields = (name, f"iteration={iteration:06}", f"value={value:.4f}\n")
    return "2026-01-01 00:00:00,000 - INFO - " + " \t\t\t\t ".join(fields)
