"""One mapping a family, found by the `model_type` of its config.json."""

from loopjax.families.gpt2.checkpoint import GPT2
from loopjax.families.hrm_text.checkpoint import HRMText
from loopjax.families.huginn.checkpoint import Huginn
from loopjax.families.llama.checkpoint import Llama
from loopjax.families.loopformer.checkpoint import LoopFormer
from loopjax.families.memory.checkpoint import AdaptiveMemory
from loopjax.families.mor.checkpoint import MixtureOfRecursions
from loopjax.families.nanbeige.checkpoint import Nanbeige
from loopjax.families.ouro.checkpoint import Ouro
from loopjax.families.parcae.checkpoint import Parcae
from loopjax.families.qwen.checkpoint import Qwen2, Qwen3
from loopjax.families.retrofit.checkpoint import Retrofit
from loopjax.families.trm.checkpoint import HRM, TRM

FAMILIES = {
    family.model_type: family()
    for family in (
        *(GPT2, Llama, Qwen2, Qwen3, Ouro, Huginn, LoopFormer, AdaptiveMemory, TRM, HRM),
        *(HRMText, Nanbeige, Parcae),
    )
}
# These share the model_type of an earlier family, and are asked first.
FAMILIES |= {"retrofit": Retrofit(), "mor": MixtureOfRecursions()}
# Those that transformers loads with no code from the folder.
PLAIN_FAMILIES = [FAMILIES[family.model_type] for family in (GPT2, Llama, Qwen2, Qwen3)]
