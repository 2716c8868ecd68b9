"""The routed experts of published models: their number, how many a token uses, H and I."""

from functools import partial

from fourge.bench.moe_cases import MoeShape
from fourge.nn.expert_formula import ExpertFormula

_gpt_oss = partial(
    MoeShape,
    format="mxfp4",
    biases=True,
    formula=ExpertFormula(interleave=1, clamp=7.0, gate_alpha=1.702, up_offset=1.0),
)
_deepseek_v4 = partial(MoeShape, format="mxfp4", formula=ExpertFormula(clamp=10.0))
_nemotron = partial(MoeShape, formula=ExpertFormula("relu2", gated=False))

QWEN3_30B = MoeShape("qwen3-30b", 128, 8, 2048, 768)
DEEPSEEK_V3_SHARD = MoeShape("deepseek-v3/8", 32, 8, 7168, 2048)
GPT_OSS_20B = _gpt_oss("gpt-oss-20b", 32, 4, 2880, 2880)

# Each is under 1 GB.
SMALL_MODELS = [
    QWEN3_30B,
    MoeShape("qwen3-next", 512, 10, 2048, 512),
    MoeShape("gemma-4-26b", 128, 8, 2816, 704, formula=ExpertFormula("gelu_tanh")),
    _nemotron("nemotron-nano", 128, 6, 2688, 1856),
]
LARGE_MODELS = [
    _nemotron("nemotron-super", 512, 22, 1024, 2688),
    MoeShape("glm-4.5-air", 128, 8, 4096, 1408),
    MoeShape("qwen3-235b", 128, 8, 4096, 1536),
    _gpt_oss("gpt-oss-120b", 128, 4, 2880, 2880),
    _deepseek_v4("deepseek-v4-flash", 256, 6, 4096, 2048),
    MoeShape("deepseek-v3", 256, 8, 7168, 2048),
    _deepseek_v4("deepseek-v4-pro", 384, 6, 7168, 3072),
]
