import json, os, pathlib, sys, time
m = int(sys.argv[1])
with open("calls", "a") as calls:
    print(*sys.argv[1:], file=calls)
if os.path.exists(f"crash-{m}"):
    sys.exit("RuntimeError: CUDA error: an illegal memory access")
if os.path.exists(f"silent-{m}"):
    sys.exit()
while os.path.exists(f"hang-{m}"):
    time.sleep(0.05)
assert os.environ["TRITON_PRINT_AUTOTUNING"] == os.environ["TRITON_CACHE_AUTOTUNING"] == "1"
cached = pathlib.Path(os.environ["TRITON_CACHE_DIR"], "HASH", "gemm.autotune.json")
if cached.exists():
    sys.exit()
options = {"num_warps": 4, "num_ctas": 1, "num_stages": 3, "maxnreg": None}
blocks = {16: m * 0.5, 32: 2.0, 256: float("inf")}
spelled = {b: ", ".join(f"{k}: {v}" for k, v in {"BLOCK": b, **options}.items()) for b in blocks}
for block in blocks:
    print(f"Autotuning kernel gemm with config {spelled[block]}")
print("Autotuning failed with out of resource: shared memory")
options["pre_hook"] = None
timings = [[{"kwargs": {"BLOCK": b}, **options}, [ms] * 3] for b, ms in blocks.items()]
cached.parent.mkdir(parents=True, exist_ok=True)
cached.write_text(json.dumps({"key": [m, "torch.float16"], "configs_timings": timings}))
print(f"Triton autotuning for function gemm,\nwith key as ({m}, 'torch.float16'),")
print(f"finished after 0.10s,\nbest config selected: {spelled[min(blocks, key=blocks.get)]};")
