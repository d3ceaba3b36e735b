"""Our GGUF files beside those of `llama-quantize --imatrix`, all judged by `llama-perplexity`.

    python tests/benchmarks/gguf_quality.py NOVEL --gguf CONVERTED.gguf --work FOLDER \\
        --like "pure IQ4_NL" Q4_K_M --chart chart.svg

CONVERTED.gguf is the model as llama.cpp's converter wrote it. It is the source of the stock files,
and the reference for every KL. llama.cpp's programs must be on PATH, and --chart needs matplotlib.

Both sides calibrate on the default text. The judges are the novel and Python's help topics. Each
of our files is searched to fit in the size of a stock file that --like names, and its rival on each
text is the best stock file that is no larger. A row that is in the work folder is not run again.
"""

import json
import re
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import side_by_side
from side_by_side import print_heading, print_row

from mpconsole.core.files.home import CONFIGS

PRESETS = "Q2_K IQ3_XS IQ3_M Q3_K_S Q3_K_M IQ4_XS IQ4_NL Q4_0 Q4_K_S Q4_K_M Q5_K_S Q5_K_M"
PURE = "Q2_K IQ3_XXS IQ3_S Q3_K IQ4_XS IQ4_NL Q4_0 Q4_K Q5_0 Q5_K"
STOCK = [*PRESETS.split(), *(f"pure {name}" for name in PURE.split())]
SHORT = 512
TEXTS = ("novel", "help topics")


class Benchmark:
    def __init__(self, options):
        self.options, self.work = options, side_by_side.work_folder(options)
        (help_topics := self.work / "help-topics.txt").write_text("\n\n".join(topics.values()))
        self.texts = dict(zip(TEXTS, (options.novel, help_topics), strict=True))

    def kept(self, name, make):
        record = self.work / f"{name}.json"
        if not record.exists():
            record.write_text(json.dumps(make()))
        return json.loads(record.read_text())

    def file(self, name):
        return self.work / f"{name}.gguf"

    def importance_matrix(self):
        text = self.work / "calibration.txt"
        text.write_text("".join(file.read_text() for file in sorted(CONFIGS.glob("text/*.txt"))))
        words = "-m", self.options.gguf, "-f", text, "-o", self.file("imatrix"), "-c", SHORT
        return cost(quietly_timed("llama-imatrix", *words, "--no-ppl"))

    def stock(self, name):
        """Its cost is that of the importance matrix and of the quantiser."""
        first = self.kept("imatrix", self.importance_matrix)

        def quantise():
            kind, _, embedding = name.removeprefix("pure ").partition("+")
            flags = ["--pure"] if name.startswith("pure ") else []
            flags += ["--token-embedding-type", embedding] if embedding else []
            files = self.options.gguf, self.file(name)
            matrix = "--imatrix", self.file("imatrix")
            second = cost(quietly_timed("llama-quantize", *matrix, *flags, *files, kind))
            return {
                "bytes": self.file(name).stat().st_size,
                "seconds": first["seconds"] + second["seconds"],
                "cpu_seconds": first["cpu_seconds"] + second["cpu_seconds"],
                "peak": max(first["peak"], second["peak"]),
            }

        return self.kept(name, quantise)

    def ours(self, name, size, *flags):
        """From an empty cache, so that its cost is a first search's."""

        def search():
            options = self.options
            words = ["--model", options.model, "--target", "llama.cpp", "--fit", size, *flags]
            words += ["--gguf", options.gguf] if options.converted_metadata else []
            words += ["--effort", options.effort, "--output", self.file(name)]
            run = side_by_side.mpconsole(self.work / f"{name} home", "search", *words)
            found = {key: run.document[key] for key in ("kl", "confirmation", "levels")}
            return {"bytes": self.file(name).stat().st_size, **cost(run), **found}

        return self.kept(name, search)

    def kl(self, name, text, context):
        """The mean, and its standard error."""
        chunks = max(1, self.options.tokens // context)
        reference = self.work / f"{text} {context}.kld"
        shared = "-c", context, "--kl-divergence-base", reference

        def make_reference():
            source = "-m", self.options.gguf, "-f", self.texts[text], "--chunks", chunks
            return bool(output_of("llama-perplexity", *source, *shared))

        def judge():
            self.kept(f"reference {text} {context}", make_reference)
            said = output_of("llama-perplexity", "-m", self.file(name), *shared, "--kl-divergence")
            return [float(each) for each in re.search(r"Mean +KLD: +(\S+) ± +(\S+)", said).groups()]

        return self.kept(f"{name} on {text} {context}", judge)


def output_of(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, check=True)
    return (done.stdout + done.stderr).decode(errors="replace")


def quietly_timed(*words):
    return side_by_side.timed(["sh", "-c", 'exec "$@" >&2', "sh", *map(str, words)])


def cost(run):
    return {"seconds": run.seconds, "cpu_seconds": run.cpu_seconds, "peak": run.peak_bytes}


def draw(benchmark, files, ours, chart):
    from matplotlib import pyplot, ticker

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, plots = pyplot.subplots(
        1, len(TEXTS), figsize=(9, 4), sharey=True, layout="constrained"
    )
    series = {"llama-quantize --imatrix": [name for name in files if name not in ours]}
    series["mpconsole"] = [name for name in ours if "--round" not in name]
    series["mpconsole --round"] = [name for name in ours if "--round" in name]
    for plot, text in zip(plots, TEXTS, strict=True):
        for (label, names), style in zip(series.items(), ("x", "s--", "o-"), strict=True):
            sizes = [files[name]["bytes"] / 1e6 for name in names]
            plot.plot(sizes, [benchmark.kl(n, text, SHORT)[0] for n in names], style, label=label)
        plot.set(title=text, xlabel="file size, MB", yscale="log")
        plot.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        plot.yaxis.set_major_formatter("{x:g}")
        plot.yaxis.set_minor_locator(ticker.NullLocator())
        plot.grid(alpha=0.25)
    plots[0].set_ylabel("KL by llama-perplexity (lower is better)")
    figure.legend(*plots[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(Path(benchmark.options.model).name)
    figure.savefig(chart, metadata={"Date": None, "Creator": None})


def main():
    parser = side_by_side.parser(__doc__)
    parser.add_argument("novel", type=lambda text: Path(text).absolute())
    parser.add_argument("--gguf", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument(
        "--stock",
        nargs="+",
        default=STOCK,
        help="Q4_K_M, 'pure Q4_0', or Q4_K_M+q5_0 for that type of embedding",
    )
    parser.add_argument("--like", nargs="*", default=[], help="the stock files whose sizes to fit")
    parser.add_argument("--long", type=int, default=4096, help="the second context; 0 for none")
    parser.add_argument("--tokens", type=int, default=8192, help="judged in each text and context")
    parser.add_argument("--effort", default="normal")
    parser.add_argument("--only-rounded", action="store_true")
    parser.add_argument("--converted-metadata", action="store_true", help="search with --gguf")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    benchmark = Benchmark(options)

    def print_file(name):
        made = files[name]
        cells = ["{:.4f} ± {:.4f}".format(*benchmark.kl(name, text, SHORT)) for text in TEXTS]
        costs = f"{made['seconds']:.0f}", f"{made['cpu_seconds']:.0f}", f"{made['peak'] / 1e9:.1f}"
        print_row(name, f"{made['bytes'] / 1e6:.1f}", *cells, *costs)

    print_heading("file", "MB", *(f"KL on the {text}" for text in TEXTS), "s", "CPU s", "peak GB")
    files, ours = {}, {}
    for name in options.stock:
        files[name] = benchmark.stock(name)
        print_file(name)
    for flags in [["--round"]] if options.only_rounded else [["--round"], []]:
        for like in options.like:
            name = " ".join(["mpconsole", *flags, "like", like])
            ours[name] = files[like]["bytes"]
            files[name] = benchmark.ours(name, ours[name], *flags)
            print_file(name)

    print()
    print_heading("file", "context", "text", "KL", "best stock file", "its KL", "ours over it")
    for name, size in ours.items():
        rivals = [other for other in options.stock if files[other]["bytes"] <= size]
        for text in TEXTS:
            rival = min(rivals, key=lambda other: benchmark.kl(other, text, SHORT))
            for context in filter(None, (SHORT, options.long)):
                own, theirs = (benchmark.kl(each, text, context)[0] for each in (name, rival))
                print_row(name, context, text, own, rival, theirs, f"{own / theirs:.2f}")

    print()
    print_heading("file", "emulated KL", "llama.cpp's on the same tokens", "difference")
    for name in ours:
        emulated, real = (files[name]["confirmation"][key] for key in ("emulated_kl", "kl"))
        print_row(name, f"{emulated:.4f}", f"{real:.4f}", f"{emulated / real - 1:+.1%}")
    if options.chart:
        draw(benchmark, files, ours, options.chart)


if __name__ == "__main__":
    main()
