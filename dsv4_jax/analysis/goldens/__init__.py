"""Each op on plain arrays, with the cases to try it on: what a port to other hardware has to match.

An op here only arranges its arguments and calls the functions that the model runs. Random inputs from N(0, 1) would
pass many wrong ports: every block would have the same scale, and neither the sink nor the clamp would matter. So each
op draws inputs that make its details count, and has a hard case for each edge. docs/porting.md specifies them all.
"""

from dsv4_jax import _checks
from dsv4_jax.analysis.conformance.definition import Definition
from dsv4_jax.analysis.conformance.op import Op
from dsv4_jax.analysis.goldens import attention, compressor, context_parallel, indexer, linear, mhc, moe, rows
from dsv4_jax.config.config import Config
from dsv4_jax.config.layer_spec import CSA_RATIO
from dsv4_jax.quant import numerics as modes

MODES = ("release", "exact", "mxfp8")


def goldens(config: Config, numerics: str = "release", index_format: str | None = None) -> dict[str, Op]:
    """Gives every op on its own, to check a port against.

    Args:
        config: The sizes of the ops, such as `Config.preset("flash")`.
        numerics: "release", "exact" or "mxfp8".
        index_format: That of the indexer's queries and keys: "mxfp4", "fp8" or "fnuz". The default is "mxfp4", and in
            `exact` numerics none.

    Returns:
        The ops by name. Those that depend on a compression ratio exist for 4, 128 and any other that the config has.

    Example:
        >>> op = goldens(Config.preset("flash"))["norm"]
        >>> bool(op.check(my_norm))
        True
    """
    return {name: Op(name, definition) for name, definition in definitions(config, numerics, index_format).items()}


def definitions(config: Config, numerics: str, index_format: str | None) -> dict[str, Definition]:
    """What `goldens` makes its ops from."""
    if not isinstance(config, Config):
        raise ValueError(f"config must be a Config, such as Config.preset('flash'), got {config!r:.80}")
    _checks.one_of("numerics", numerics, MODES)
    mode = modes.named(numerics, index_format)
    ratios = sorted({*compressor.RELEASED_RATIOS, *config.compress_ratios} - {0})

    def compressors(prefix: str, kind: type[compressor.AnyCompressor]) -> dict[str, Definition]:
        for_attention = {f"{prefix}compressor_{ratio}": kind(config, mode, ratio) for ratio in ratios}
        return {**for_attention, f"{prefix}index_compressor": kind(config, mode, CSA_RATIO, for_indexer=True)}

    return {
        "attention": attention.Attention(config, mode),
        "index_scores": indexer.IndexScores(config, mode),
        "indexer": indexer.Indexer(config, mode),
        **compressors("", compressor.Compressor),
        "routing": moe.Routing(config, mode),
        "moe": moe.RoutedExperts(config, mode),
        "shared_expert": moe.SharedExpert(config, mode),
        "linear": linear.Linear(config, mode),
        "grouped_linear": linear.GroupedLinear(config, mode),
        "mtp_projection": linear.MTPProjection(config, mode),
        "hyper": mhc.HyperConnection(config, mode),
        "rope": rows.Rope(config, mode),
        "hadamard": rows.Hadamard(config, mode),
        "norm": rows.Norm(config, mode),
        "window_rows": rows.WindowRows(config, mode),
        "index_queries": rows.IndexQueries(config, mode),
        **compressors("paged_", compressor.PagedCompressor),
        "paged_indexer": indexer.PagedIndexer(config, mode),
        **{f"paged_attention_{ratio}": attention.PagedAttention(config, mode, ratio) for ratio in (0, *ratios)},
        **compressors("rank_", context_parallel.RankCompressor),
        "rank_attention": context_parallel.RankAttention(config, mode),
    }
