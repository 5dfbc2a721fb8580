"""Rewrites the pages' tables and the chart from the results files. The chart needs Matplotlib."""

import collections
import functools
import itertools
import re
import statistics
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.cases import OPS
from benchmarks.harness import record
from benchmarks.harness.record import Result

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/*.md")])]

GROUPED_MM = "PyTorch's `torch._grouped_mm`"
BEST_TOP_K = "`lax.top_k` in its fastest mode"
STOCK_SAMPLER = "`jax.random.categorical`, after a sort for top-k or top-p"


def load(name: str) -> list[Result]:
    return record.load(record.RESULTS / f"{name}.json")


def _stamped(results: Iterable[Result], field: str) -> str:
    """The values that a field has in the results' stamps."""
    return " and ".join(sorted({str(x["stamp"][field]) for x in results}))


def ours(result: Result) -> float:
    """What a caller gets, where `implementation=None` was timed too."""
    return result["us"].get("default", result["us"]["native"])


def speedup(result: Result) -> float:
    return result["us"]["jax"] / ours(result)


def speedup_over_best(result: Result) -> float:
    """Over the fastest way to ask JAX, which may give up the order of ties."""
    return min(us for name, us in result["us"].items() if name.startswith("jax")) / ours(result)


def headline(op: str) -> list[Result]:
    return _suite("kernels", op, "bars")


def is_slower(us: float, other_us: float) -> bool:
    return us > max(1.05 * other_us, other_us + 0.5)


def _suite(file: str, op: str, suite: str) -> list[Result]:
    return [x for x in load(file) if (x["op"], x["suite"]) == (op, suite)]


def _case(file: str, name: str) -> Result:
    (result,) = (x for x in load(file) if x["case"] == name)
    return result


def _over(peer: str) -> Callable[[Result], float]:
    return lambda result: result["us"][peer] / ours(result)


def _us(time: float | None) -> str:
    return "" if time is None else f"{time:,.1f}" if time < 100 else f"{time:,.0f}"


def _times(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x"


def _table(*columns: str, rows: Iterable[Iterable[Any]], labels: int = 1) -> str:
    """The first `labels` columns are aligned left, and the rest right."""
    lines = [columns, ["---"] * labels + ["---:"] * (len(columns) - labels), *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def _grouped(results: Iterable[Result], key: Callable[[Result], str]) -> dict[str, list[Result]]:
    groups = collections.defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return groups


def _spread(results: list[Result], ratio: Callable[[Result], float] = speedup) -> list[str]:
    each = list(map(ratio, results))
    return [str(len(each)), *map(_times, (min(each), statistics.geometric_mean(each), max(each)))]


def _bound(result: Result) -> str:
    """The memory floor, or our rate where arithmetic takes longer than memory."""
    if "flop" in result:
        return f"{result['flop'] / ours(result) / 1e6:.0f} TFLOP/s"
    return _us(result["floor_us"] or None)


def _bound_title(results: Iterable[Result]) -> str:
    return " or ".join(sorted({"Rate" if "flop" in x else "Floor" for x in results})).capitalize()


def _cases(results: list[Result]) -> str:
    def row(result: Result) -> Iterator[Any]:
        us = result["us"]
        yield result["case"]
        yield from (_bound(result), _us(us["native"]))
        yield len(result["launches_us"])
        yield from (_us(us.get(peer)) for peer in peers)
        yield _times(speedup(result))

    timed = dict.fromkeys(name for result in results for name in result["us"])
    peers = [name for name in timed if name != "native"]
    columns = ["Case", _bound_title(results), "native", "Launches", *peers, "Speed-up"]
    return _table(*columns, rows=map(row, results))


def _launches(results: list[Result]) -> str:
    rows = ([x["case"], _bound(x), _us(ours(x)), len(x["launches_us"])] for x in results)
    return _table("Case", _bound_title(results), "Ours", "Launches", rows=rows)


def _sweeps(results: list[Result]) -> str:
    compared = (x for x in results if "jax" in x["us"])
    suites = _grouped(compared, lambda x: f"{OPS[x['op']]}, `{x['suite']}`")
    rows = ([name, *_spread(each)] for name, each in suites.items())
    return _table("Suite", "Cases", "Least", "Geometric mean", "Most", rows=rows)


def _variations(results: list[Result]) -> str:
    native = {result["case"]: result["us"]["native"] for result in results}
    ratios = collections.defaultdict(list)
    for result in results:
        if "varies" in result:
            what, plain = result["varies"]
            ratios[what].append(result["us"]["native"] / native[plain])
    rows = (
        [what, len(each), f"{statistics.median(each):.2f}", f"{max(each):.2f}"]
        for what, each in ratios.items()
    )
    return _table("Variation", "Cases", "Median", "Worst", rows=rows)


def _losses(results: list[Result]) -> str:
    def rows() -> Iterator[list[str]]:
        for result in results:
            us = dict(result["us"])
            native, default = us.pop("native"), us.pop("default", None)
            ahead = [f"{name} {_us(time)}" for name, time in us.items() if is_slower(native, time)]
            if ahead:
                yield [result["case"], _us(native), _us(default), ", ".join(ahead)]

    return _table("Case", "native", "default", "Ahead of native", rows=rows())


def _random_products(results: list[Result]) -> str:
    def row(label: str, name: str, points: list[Result]) -> Iterator[Any]:
        speeds = [x["us"]["jax"] / x["us"][name] for x in points]
        yield from (label, len(points), sum(x["paths"][name] == "xla" for x in points))
        yield from map(_times, (min(speeds), statistics.geometric_mean(speeds), max(speeds)))
        for other in ("jax", "twin"):
            yield sum(is_slower(x["us"][name], x["us"][other]) for x in points)

    families = _grouped(results, lambda x: x["case"].split()[0])
    rows = [row(family, "default", points) for family, points in families.items()]
    rows += [row("All", "default", results), row('All, with `"native"`', "native", results)]
    columns = ["Family", "Points", "To XLA", "Least", "Geometric mean", "Most"]
    return _table(*columns, "Slower than jax", "Slower than float32", rows=rows)


def _random_losses(results: list[Result]) -> str:
    rows = (
        [x["case"], x["paths"]["default"], *(_us(x["us"][n]) for n in ("default", "jax", "twin"))]
        for x in results
        if is_slower(x["us"]["default"], min(x["us"]["jax"], x["us"]["twin"]))
    )
    return _table("Point", "Path", "default", "jax", "float32", rows=rows)


def rules_table(results: list[Result]) -> str:
    rows = (
        [rule, f"`{points[0]['to']}`", *_spread(points, lambda x: x["us"][1] / x["us"][0])]
        for rule, points in _grouped(results, lambda x: x["rule"]).items()
    )
    return _table("Rule", "To", "Points", "Least", "Geometric mean", "Most", rows=rows)


def _dot_general() -> str:
    results = load("dot_general")
    rows = [
        ["`dot_general`", *_spread(results)],
        ["`batched_dot`", *_spread(results, lambda x: x["us"]["jax"] / x["us"]["batched_dot"])],
    ]
    return _table("Speed-up over JAX", "Cases", "Least", "Geometric mean", "Most", rows=rows)


def switch_table(results: list[Result]) -> str:
    def row(call: str, points: list[Result]) -> Iterator[Any]:
        taken = [x for x in points if x["taken"]]
        yield from (call, len(points))
        yield from _spread(taken, lambda x: x["us"]["jax"] / x["us"]["ours"]) if taken else "0   "
        yield sum(is_slower(x["us"]["ours"], x["us"]["jax"]) for x in taken)
        yield sum(is_slower(x["us"]["jax"], x["us"]["ours"]) for x in points if not x["taken"])

    calls = _grouped(results, lambda x: f"`{x['case'].split()[0]}`")
    columns = "Call", "Points", "Taken", "Least", "Geometric mean", "Most", "Slower"
    rows = (row(*each) for each in (calls | {"All": results}).items())
    return _table(*columns, "Left, though ours is faster", rows=rows)


def is_cliff(result: Result) -> bool:
    """By the kernels' time or by the wall clock, which also sees a wait for the host."""
    return any(result[x]["ours"] > 1.5 * result[x]["jax"] + 20 for x in ("us", "wall_us"))


def ragged_sweep_table(results: list[Result]) -> str:
    def row(types: str, points: list[Result]) -> Iterator[Any]:
        taken = [x["us"] for x in points if "switch" in x["us"]]
        yield from (types, *_spread(points, lambda x: x["us"]["jax"] / x["us"]["ours"]))
        yield from (sum(map(is_cliff, points)), len(taken))
        yield sum(is_slower(x["switch"], x["jax"]) for x in taken)

    groups = dict(sorted(_grouped(results, lambda x: x["types"]).items())) | {"All": results}
    columns = "Types", "Points", "Least", "Geometric mean", "Most", "Cliffs", "Taken by the switch"
    return _table(*columns, "Slower with it", rows=itertools.starmap(row, groups.items()))


def _ragged_points(results: list[Result]) -> str:
    def row(x: Result) -> Iterator[str]:
        yield x["case"]
        yield from (_us(x[clock][who]) for clock in ("us", "wall_us") for who in ("ours", "jax"))

    columns = "Ours", "JAX", "Ours, wall clock", "JAX, wall clock"
    return _table("Case", *columns, rows=map(row, results))


def gemma_table(results: list[Result]) -> str:
    if not results:
        return "No case has a result."

    def row(x: Result) -> Iterator[str]:
        us, scratch = x["us"], x["scratch_bytes"]
        yield from (x["case"], _us(us["jax"]), _us(us["switch"]), _times(us["jax"] / us["switch"]))
        yield f"{scratch['switch'] / 1e6:,.0f} against {scratch['jax'] / 1e6:,.0f}"

    device, jax, gemma = (_stamped(results, x) for x in ("device", "jax", "gemma"))
    columns = "Case", "JAX, us", "With `accelerate`, us", "Speed-up", "Scratch, MB"
    machine = f"Measured on an {device}, with JAX {jax} and gemma {gemma}."
    return f"{_table(*columns, rows=map(row, results))}\n\n{machine}"


def _half_sums() -> str:
    rows = (
        [x["case"], *map(_us, x["us"].values()), *(f"{e:.1e}" for e in x["errors"].values())]
        for x in load("half_sums")
    )
    columns = [
        f"{what}, {sums} sums" for what in ("us", "Error") for sums in ("float32", "float16")
    ]
    return _table("Case", *columns, rows=rows)


def _gelu_error() -> str:
    def rows() -> Iterator[list[str]]:
        results = load("gelu_error")
        for value, slope in zip(results[::2], results[1::2], strict=True):
            worst = [f"{x['worst_ulp']:,.1f}" for x in (value, slope)]
            lost = [
                f"{x['not_finite']:,} {x['quantity']}s, from abs(x) = {x['not_finite_from']:g}"
                for x in (value, slope)
                if x["not_finite"]
            ]
            names = [value["dtype"], f"`{value['function']}`", value["formula"]]
            yield [*names, *worst, "; ".join(lost) or "none"]

    columns = ["Type", "Function", "Formula", "Value, ulp", "Derivative, ulp", "Wrongly not finite"]
    return _table(*columns, rows=rows())


def _dense_accuracy() -> str:
    def row(x: Result) -> Iterator[Any]:
        yield from (x["dtype"], f"`{x['function']}`", f"{x['largest_error']:.1e}")
        yield from (f"{x['ulp_above'][low]:,.1f}" for low in ("0", "-4"))
        yield from (x["finite_inputs_lost"], ", ".join(x["at_infinities"]))

    columns = ["Type", "Function", "Largest error", "ulp, x > 0", "ulp, x > -4"]
    rows = map(row, load("dense_accuracy"))
    return _table(*columns, "Wrongly not finite", "At -inf, inf", rows=rows)


def _programs(results: list[Result]) -> str:
    def row(x: Result) -> Iterator[str]:
        us, peaks = x["us"], x.get("peak_bytes", {})
        fastest = (f" ({name})" for name, t in x.get("stock_us", {}).items() if t == us["jax"])
        yield from (x["case"], _us(us["ours"]), _us(us["jax"]) + next(fastest, ""))
        yield _times(us["jax"] / us["ours"])
        if peaks:
            yield " against ".join(f"{x / 1e9:.1f}" for x in peaks.values())

    columns = ["Program", "With jax_halfops, us", "Stock JAX, us", "Speed-up"]
    columns += ["Peak GB, ours against JAX's"] * any("peak_bytes" in x for x in results)
    return _table(*columns, rows=map(row, results))


def _machine(results: list[Result]) -> str:
    field = functools.partial(_stamped, results)
    return (
        f"Measured on {field('date')} on one {field('device')}, which copies "
        f"{statistics.median_low(x['stamp']['copy_tb_per_s'] for x in results)} TB/s, with "
        f"jax_halfops {field('jax_halfops')}, jax {field('jax')} and PyTorch {field('torch')}."
    )


def _experts() -> dict[str, str]:
    results = load("experts")
    named = {x["case"]: x for x in results}
    plain = _grouped((x for x in results if x["suite"] == "experts"), lambda x: x["op"])

    def product(x: Result) -> Iterator[str]:
        pipelined = named[f"{x['case']} pipelined kernel"]
        yield from (x["case"].removeprefix("ragged "), _bound(x))
        yield from map(_us, (ours(x), x["us"]["torch"]))
        yield from (_times(x["us"]["torch"] / ours(x)), _us(ours(pipelined)))

    columns = _bound_title(plain["ragged"]), "Ours", "PyTorch", "Speed-up", "Pipelined kernel"
    return {
        "experts_machine": _machine(results),
        "ragged": _table("Case", *columns, rows=map(product, plain["ragged"])),
        "ragged_variations": _variations([x for x in results if x["suite"] != "pipelined"]),
        "layers": _launches(plain["experts"]),
    }


def _moe() -> dict[str, str]:
    results = load("moe")
    suites = _grouped(results, lambda x: x["suite"])
    plain = {x["case"]: ours(x) for x in suites["moe"]}

    def layer(x: Result) -> Iterator[Any]:
        three_ops = x["us"]["three ops"]
        yield from (x["case"].removeprefix("moe "), _bound(x), _us(ours(x)), len(x["launches_us"]))
        yield from (_us(three_ops), _times(three_ops / ours(x)))

    ratios = {tuple(x["varies"]): ours(x) / plain[x["varies"][1]] for x in suites["moe_variants"]}
    labels, cases = (dict.fromkeys(each) for each in zip(*ratios, strict=True))
    variants = ([x, *(f"{ratios[x, case]:.2f}" for case in cases)] for x in labels)
    works = (re.sub(r"moe |bf16 |x\d+x.*", "", case) for case in cases)
    columns = _bound_title(suites["moe"]), "`moe`", "Launches", "Three ops", "Speed-up"
    return {
        "moe_machine": _machine(results),
        "moe": _table("Case", *columns, rows=map(layer, suites["moe"])),
        "moe_variants": _table("Variation", *works, rows=variants),
        "moe_skew": _variations(suites["moe"] + suites["moe_skew"]),
    }


def _token_counts(results: list[Result]) -> str:
    """Of the one layer that is timed at every power of two."""
    pattern = re.compile(r"decode int4 qwen (\d+)x\S+ g=\d+ k=\d+")
    counts = {int(x[1]): each for each in results if (x := pattern.fullmatch(each["case"]))}

    def rows() -> Iterator[list[str]]:
        before = None
        for tokens, x in sorted(counts.items()):
            ratio = ours(x) / (x["floor_us"] + 15)
            step = f"{ratio / before:.2f}" if before else ""
            yield [f"{tokens:,}", _us(x["floor_us"]), _us(ours(x)), f"{ratio:.2f}", step]
            before = ratio

    return _table("Tokens", "Floor", "Ours", "Over floor + 15", "Step", rows=rows())


def quantized_times(results: list[Result]) -> str:
    named = {x["case"]: x for x in results}

    def row(x: Result) -> Iterator[Any]:
        portable = named.get(f"{x['case']}, portable kernels")
        yield from (x["case"].removeprefix("decode "), _bound(x), _us(ours(x)))
        yield from (len(x["launches_us"]), _us(portable and ours(portable)))

    plain = [x for x in results if x["suite"] == "quantized"]
    columns = "Case", _bound_title(plain), "Ours", "Launches", "Portable kernels"
    compared = [x for x in results if "varies" not in x or x["varies"][1] in named]
    parts = [
        _machine(results),
        _table(*columns, rows=map(row, plain)),
        "Each figure below is a variation's time divided by that of the plain case:",
        _variations(compared),
        "The int4 `qwen` layer at each number of tokens. A step is a row's ratio divided by the\n"
        "ratio of the row above, so a jump in time shows as a large step:",
        _token_counts(results),
    ]
    return "\n\n".join(parts)


def _quantized() -> dict[str, str]:
    def row(x: Result) -> Iterator[str]:
        yield from (x["case"], f"{x['bits']:.2f}", f"{x['weight_error']:.1%}")
        yield from (
            f"{x['divergence']:.4f}",
            f"{x['same_best_token']:.1%}",
            f"{x['perplexity']:.2f}",
        )

    columns = "Format", "Bits per weight", "Weights' error", "KL divergence", "Same best token"
    is_timed = (record.RESULTS / "quantized.json").exists()
    return {
        "quantized_times": quantized_times(load("quantized") if is_timed else []),
        "quantized_accuracy": _table(
            *columns, "Perplexity", rows=map(row, load("quantized_accuracy"))
        ),
    }


def _sampling() -> dict[str, str]:
    results = load("sample")

    def row(x: Result) -> Iterator[str]:
        yield x["case"].removeprefix("sample ")
        yield from map(_us, (x["floor_us"], ours(x), x["us"]["xla form"], x["us"]["jax"]))
        yield _times(speedup(x))

    rows = (row(x) for x in results if x["suite"] == "sample")
    return {
        "sample_machine": _machine(results),
        "sample": _table("Case", "Floor", "Ours", "Our XLA form", "JAX", "Speed-up", rows=rows),
        "sample_variations": _variations(results),
    }


def _summary() -> str:
    comparisons = [
        ("moe", "The same layer on our three ops", _suite("moe", "moe", "moe"), _over("three ops")),
        ("ragged_dot", GROUPED_MM, _suite("experts", "ragged", "experts"), _over("torch")),
        ("top_k", "`lax.top_k`", headline("top_k"), speedup),
        ("top_k", BEST_TOP_K, headline("top_k"), speedup_over_best),
        ("sample", STOCK_SAMPLER, _suite("sample", "sample", "sample"), speedup),
        ("fast_gelu", "`jax.nn.gelu`", headline("gelu"), speedup),
        ("batched_dot", "`jnp.matmul`", headline("dot"), speedup),
        ("dense", "`jax.nn.gelu(x @ w + bias)`", headline("dense"), speedup),
    ]
    rows = ([f"`{op}`", baseline, *_spread(*rest)] for op, baseline, *rest in comparisons)
    return _table("Op", "Baseline", "Cases", "Least", "Geometric mean", "Most", rows=rows, labels=2)


def _headlines() -> str:
    step = _case("wall_clock", "train 64 experts on 8 x 512 tokens, accelerate")

    def gain(result: Result) -> str:
        return _times(result["us"]["jax"] / result["us"]["ours"])

    def decoding(batch: int) -> str:
        name = f"decode 16 tokens of gpt-oss-120b in MXFP4 at batch {batch}"
        return gain(_case("wall_clock", name))

    def span(op: str, baseline: str, *comparison: Any) -> list[str]:
        cases, least, _, most = _spread(*comparison)
        return [f"`{op}`, in {cases} cases", baseline, f"{least} to {most}"]

    rows = [
        [
            "A training step of a model with 64 experts, with `accelerate()` alone",
            f"The same code on JAX {_stamped([step], 'jax')}",
            gain(step),
        ],
        [
            "Decoding with gpt-oss-120b's shapes in MXFP4, at batch 1 and 32",
            "Plain JAX, which gathers and unpacks the chosen experts",
            f"{decoding(1)} and {decoding(32)}",
        ],
        span("ragged_dot", GROUPED_MM, _suite("experts", "ragged", "experts"), _over("torch")),
        span("top_k", BEST_TOP_K, headline("top_k"), speedup_over_best),
    ]
    return _table("On an H100", "Baseline", "Speed-up", rows=rows, labels=2)


@functools.cache
def _sections() -> dict[str, str]:
    results, sweeps = load("kernels"), load("sweeps")
    programs = load("wall_clock")
    return {
        "machine": _machine(results),
        **_experts(),
        **_moe(),
        **_quantized(),
        **_sampling(),
        "headlines": _headlines(),
        "summary": _summary(),
        **{op: _cases(headline(op)) for op in OPS},
        "sweeps": _sweeps(sweeps),
        "sweep_losses": _losses(sweeps),
        "sweeps_machine": _machine(sweeps),
        "variations": _variations(sweeps),
        **{
            suite: _cases([x for x in results if x["suite"] == suite])
            for suite in ("unsorted", "argsort")
        },
        "losses": _losses(results),
        "switch": switch_table(load("switch_sweep")),
        "ragged_sweep": ragged_sweep_table(load("ragged_sweep")),
        "ragged_named": _ragged_points(
            [x for x in load("ragged_sweep") if x["is_named"] or is_cliff(x)]
        ),
        "gemma_layer": gemma_table(load("gemma_layer")),
        "programs": _programs([x for x in programs if "peak_bytes" not in x]),
        "models": _programs([x for x in programs if "peak_bytes" in x]),
        "random_products": _random_products(load("dot_sweep")),
        "random_losses": _random_losses(load("dot_sweep")),
        "rules": rules_table(load("dot_rules")),
        "dot_general": _dot_general(),
        "half_sums": _half_sums(),
        "gelu_error": _gelu_error(),
        "dense_accuracy": _dense_accuracy(),
    }


def refreshed(page: Path) -> str:
    """The page, with what lies between each `<!-- name -->` and `<!-- end -->` made anew."""
    sections = _sections()
    return re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda match: f"<!-- {match[1]} -->\n\n{sections[match[1]]}\n\n<!-- end -->",
        page.read_text("utf-8"),
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    from benchmarks.harness import chart

    for each in PAGES:
        each.write_text(refreshed(each), "utf-8")
    speedups = {name: list(map(speedup, headline(op))) for op, name in OPS.items()}
    chart.draw(speedups, _stamped(load("kernels"), "device"), ROOT / "docs" / "speedups.svg")
